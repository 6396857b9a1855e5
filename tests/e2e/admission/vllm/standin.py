"""A small imitation of vLLM's scheduler, with the internals that the class uses.

`test_standin.py` holds it to the same decisions as the real one, step for step.
"""

import enum
from dataclasses import dataclass
from types import SimpleNamespace as Bag

from tests.e2e.admission.vllm.rig import BLOCK, loadable

Status = enum.Enum(
    "Status",
    "WAITING WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR WAITING_FOR_REMOTE_KVS RUNNING PREEMPTED"
    " FINISHED_STOPPED",
)
Pause = enum.Enum("Pause", "UNPAUSED PAUSED_NEW")


class Request:
    def __init__(self, job, arrival):
        self.request_id, self.priority, self.arrival_time = job.name, job.priority, arrival
        self.tokens, self.max_tokens = list(job.prompt), job.length
        self.num_prompt_tokens = len(job.prompt)
        self.lora_request = Bag(lora_int_id=job.lora) if job.lora else None
        self.session_id = job.label
        self.status = Status.WAITING
        self.is_prefill_chunk = self.has_encoder_inputs = False
        self.num_computed_tokens = self.num_output_placeholders = 0
        self.num_in_flight_tokens = self.num_stale_output_tokens = self.last_step = 0
        self.block_hashes = []
        self.extend([])

    num_tokens = num_tokens_with_spec = property(lambda self: len(self.tokens))
    num_output_tokens = property(lambda self: len(self.tokens) - self.num_prompt_tokens)

    def extend(self, tokens):
        self.tokens += tokens
        while (end := (len(self.block_hashes) + 1) * BLOCK) <= len(self.tokens):
            adapter = self.lora_request.lora_int_id if self.lora_request else 0
            self.block_hashes.append(hash((adapter, *self.tokens[:end])))

    def is_finished(self):
        return self.status is Status.FINISHED_STOPPED


def rank(request):
    return request.priority, request.arrival_time


class Queue:
    def __init__(self):
        self._requests = []

    def __len__(self):
        return len(self._requests)

    def __iter__(self):
        return iter(list(self._requests))

    def add_request(self, request):
        self._requests = sorted([*self._requests, request], key=rank)

    def peek_request(self):
        return self._requests[0]

    def remove_requests(self, requests):
        self._requests = [each for each in self._requests if each not in requests]


@dataclass(eq=False)
class Block:
    block_id: int
    ref_cnt: int = 0
    content: int | None = None
    is_null = False


class FullAttentionManager:
    block_size = BLOCK


class Cache:
    """The cache manager, its coordinator and its block pool in one."""

    def __init__(self, setup):
        self.coordinator = self.block_pool = self
        self.single_type_managers = [FullAttentionManager()]
        self.watermark_blocks = int(setup.watermark * (setup.blocks + 1))
        self.num_gpu_blocks = setup.blocks + 1
        self._free = [Block(number) for number in range(setup.blocks)]
        self._held, self._cached = {}, {}

    def get_num_free_blocks(self):
        return len(self._free)

    def get_blocks(self, request_id):
        return Bag(blocks=(self._held.get(request_id, []),))

    def get_computed_blocks(self, request):
        hits = []
        for content in request.block_hashes[: (request.num_tokens - 1) // BLOCK]:
            if not self._cached.get(content):
                break
            hits.append(self._cached[content][0])
        return Bag(blocks=(hits,)), len(hits) * BLOCK, 0

    def get_num_blocks_to_allocate(
        self,
        request_id,
        num_tokens,
        new_computed_blocks,
        num_encoder_tokens,
        total_computed_tokens,
        num_local_computed_tokens,
        num_tokens_main_model,
        apply_admission_cap=False,
        prefill_end=0,
    ):
        return self._cost(request_id, num_tokens, new_computed_blocks[0])

    def _cost(self, request_id, tokens, hits):
        missing = -(-tokens // BLOCK) - len(self._held.get(request_id, ())) - len(hits)
        return max(missing, 0) + sum(block.ref_cnt == 0 for block in hits)

    def fits(self, request, tokens, hits=(), reserve=0):
        return self._cost(request.request_id, tokens, hits) + reserve <= len(self._free)

    def missing(self, request):
        return self._cost(request.request_id, request.num_tokens, ())

    def allocate(self, request, tokens, hits=(), publish=True):
        held = self._held.setdefault(request.request_id, [])
        self._free = [block for block in self._free if block not in hits]
        taken = list(hits)
        while (len(held) + len(taken)) * BLOCK < tokens:
            taken.append(block := self._free.pop(0))
            if block.content is not None:
                self._cached[block.content].remove(block)
                block.content = None
        for block in taken:
            block.ref_cnt += 1
        held += taken
        if publish:
            self.publish(request, tokens)

    def publish(self, request, tokens):
        contents = request.block_hashes[: tokens // BLOCK]
        for block, content in zip(self._held[request.request_id], contents, strict=False):
            if block.content is None:
                block.content = content
                self._cached.setdefault(content, []).append(block)

    def take_from(self, request):
        return self._held.pop(request.request_id, [])[::-1]

    def free(self, blocks):
        for block in blocks:
            block.ref_cnt -= 1
        unused = [block for block in blocks if block.ref_cnt == 0]
        self._free[:0] = [block for block in unused if block.content is None]
        self._free += [block for block in unused if block.content is not None]


class OffloadingConnector:
    """Has what `loadable` says."""


class Scheduler:
    stops_at_own_preemption = True  # up to 0.32
    requires_kv_delivery = False
    placeholders_per_step = 0
    need_mamba_block_aligned_split = False

    def __init__(self, vllm_config, setup):
        self.vllm_config, self.scheduler_config = vllm_config, vllm_config.scheduler_config
        self.lora_config = Bag(max_loras=setup.loras) if setup.loras else None
        self.connector = OffloadingConnector() if setup.loads else None
        self._defers_frees = setup.loads and setup.overlap
        self._steps_begun = self._steps_ended = 0
        self.ec_connector = self.aux_output_connector = None
        self.block_size = self.hash_block_size = BLOCK
        self.max_model_len = 4096
        self.max_num_active_reqs, self.max_num_scheduled_tokens = setup.slots, setup.budget
        self.num_lookahead_tokens = self.num_waiting_for_streaming_input = 0
        self.pause_state = Pause.UNPAUSED
        self.kv_cache_manager = Cache(setup)
        self.requests, self.running, self.waiting = {}, [], Queue()
        self.reset_preempted_req_ids = set()
        self.adaptive_long_prefill_threshold = setup.adaptive
        self.kv_holding_waiting, self.deferred_waiting = Queue(), set()
        self.finished_recving_kv_req_ids, self.deferred_frees = set(), []

    def add_request(self, request):
        self.requests[request.request_id] = request
        self.waiting.add_request(request)

    def finish(self, request):
        request.status = Status.FINISHED_STOPPED
        self._free(request)
        self.waiting.remove_requests([request])
        self.running = [each for each in self.running if each is not request]
        del self.requests[request.request_id]

    def _is_in_use(self, request):
        return self._defers_frees and request.last_step > self._steps_ended

    def _free(self, request):
        blocks = self.kv_cache_manager.take_from(request)
        if self._is_in_use(request):
            self.deferred_frees.append((self._steps_begun, blocks))
        else:
            self.kv_cache_manager.free(blocks)

    def _preempt_request(self, request, timestamp, drop_stale_output=False):
        assert request.status is Status.RUNNING
        self._free(request)
        request.status = Status.PREEMPTED
        request.num_computed_tokens = request.num_output_placeholders = 0
        request.num_stale_output_tokens = request.num_in_flight_tokens
        self.waiting.add_request(request)
        self.reset_preempted_req_ids.add(request.request_id)

    def schedule(self, throttle_prefills=False):
        plan, running = {}, len(self.running)
        self._continue_running(plan)
        if len(self.running) == running and self.pause_state is Pause.UNPAUSED:
            self._admit_waiting(plan)
        self._steps_begun += bool(plan)
        for name, tokens in plan.items():
            request = self.requests[name]
            request.last_step = self._steps_begun
            request.num_computed_tokens += tokens
            request.num_in_flight_tokens += tokens
            known = request.num_tokens + request.num_output_placeholders
            request.is_prefill_chunk = request.num_computed_tokens < known
            if not request.is_prefill_chunk:
                request.num_output_placeholders += self.placeholders_per_step
        preempted, self.reset_preempted_req_ids = self.reset_preempted_req_ids, set()
        return Bag(
            num_scheduled_tokens=plan, preempted_req_ids=preempted, scheduled_spec_decode_tokens={}
        )

    def update_from_output(self, scheduler_output, model_runner_output):
        self._steps_ended += bool(scheduler_output.num_scheduled_tokens)
        while self.deferred_frees and self.deferred_frees[0][0] <= self._steps_ended:
            self.kv_cache_manager.free(self.deferred_frees.pop(0)[1])
        return list(_take_tokens(self, scheduler_output, model_runner_output))

    def make_stats(self):
        waiting, deferred = self.get_request_counts()[1], len(self.deferred_waiting)
        return Bag(num_waiting_reqs=waiting - deferred, num_skipped_waiting_reqs=deferred)

    def _mamba_block_aligned_split(self, request, num_new_tokens, cached=0):
        raise AssertionError("this model has no Mamba layers")

    def _split(self, request, tokens):
        if self.need_mamba_block_aligned_split:
            return self._mamba_block_aligned_split(request, tokens)
        return tokens

    def _budget(self, plan):
        return self.max_num_scheduled_tokens - sum(plan.values())

    def _chunk_limit(self):
        config, present = self.scheduler_config, sum(self.get_request_counts())
        if present <= 1 or not config.long_prefill_token_threshold:
            return 10**9
        even = config.max_num_batched_tokens // present * self.adaptive_long_prefill_threshold
        return max(config.long_prefill_token_threshold, even)

    def get_request_counts(self):
        return len(self.running), len(self.waiting) + len(self.kv_holding_waiting)

    def _continue_running(self, plan):
        limit = self._chunk_limit()
        for request in list(self.running):
            ahead = request.num_output_placeholders
            ending = ahead and request.num_output_tokens + ahead >= request.max_tokens
            if request.status is not Status.RUNNING or ending or not self._budget(plan):
                continue
            done = request.num_computed_tokens
            tokens = min(request.num_tokens + ahead - done, limit, self._budget(plan))
            if not (tokens := self._split(request, tokens)):
                continue
            while not self.kv_cache_manager.fits(request, done + tokens):
                victim = max(self.running, key=rank)
                if self._is_in_use(victim):
                    return
                self.running.remove(victim)
                plan.pop(victim.request_id, None)
                self._preempt_request(victim, 0)
                if victim is request:
                    break
            else:
                self.kv_cache_manager.allocate(request, done + tokens)
                plan[request.request_id] = tokens
                continue
            if self.stops_at_own_preemption:
                return

    def _admit_waiting(self, plan):
        for request in [*self.kv_holding_waiting, *self.waiting]:
            taken = len(self.running) + self.num_waiting_for_streaming_input
            if taken >= self.max_num_active_reqs or not self._budget(plan):
                return
            if not (self._must_pass_over(request, plan) or self._admit(request, plan)):
                return

    def _admit(self, request, plan):
        cache, hits, cached = self.kv_cache_manager, (), request.num_computed_tokens
        reserve = cache.watermark_blocks if self.running else 0
        if not cached:
            found, cached, _ = cache.get_computed_blocks(request)
            hits = found.blocks[0]
        if not cache.fits(request, request.num_tokens, hits, reserve):
            return False
        if self.connector and not request.num_computed_tokens and loadable(request, cached):
            return self._load(request, cached + loadable(request, cached), hits, reserve, plan)
        tokens = min(request.num_tokens - cached, self._chunk_limit())
        if tokens > self._budget(plan) and not self.scheduler_config.enable_chunked_prefill:
            return False
        if not (tokens := self._split(request, min(tokens, self._budget(plan)))):
            return False
        plan[request.request_id] = tokens
        cache.allocate(request, cached + tokens, hits)
        request.status, request.num_computed_tokens = Status.RUNNING, cached
        self.waiting.remove_requests([request])
        self.kv_holding_waiting.remove_requests([request])
        self.running.append(request)
        return True

    def _load(self, request, tokens, hits, reserve, plan):
        cache = self.kv_cache_manager
        reading = [r for r in self.running if r.is_prefill_chunk or r.request_id in plan]
        # Not by their queue, from which the class hides those that must wait.
        waiting = [r for r in self.requests.values() if r.status is not Status.RUNNING]
        holding = [r for r in waiting if r.num_computed_tokens]
        reserve += sum(map(cache.missing, [*reading, *holding]))
        if not cache.fits(request, tokens, hits, reserve):
            return False
        cache.allocate(request, tokens, hits, publish=False)
        request.status, request.num_computed_tokens = Status.WAITING_FOR_REMOTE_KVS, tokens
        self.waiting.remove_requests([request])
        self.kv_holding_waiting.add_request(request)
        return True

    def _must_pass_over(self, request, plan):
        if request.status is Status.WAITING_FOR_REMOTE_KVS:
            if request.request_id not in self.finished_recving_kv_req_ids:
                return True
            self.finished_recving_kv_req_ids.remove(request.request_id)
            self.kv_cache_manager.publish(request, request.num_computed_tokens)
            request.status = Status.WAITING
        if request.status is Status.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR:
            grammar = request.structured_output_request.grammar
            return grammar is None or isinstance(grammar, Exception)
        batch = [request, *(self.requests[name] for name in plan)]
        adapters = {each.lora_request.lora_int_id for each in batch if each.lora_request}
        too_many = self.lora_config and len(adapters) > self.lora_config.max_loras
        return request.num_stale_output_tokens or too_many


class AsyncScheduler(Scheduler):
    placeholders_per_step = 1


class DiffusionScheduler(Scheduler):
    pass


class SchedulerConfig(Bag):
    def get_scheduler_cls(self):
        if self.scheduler_cls:
            return globals()[self.scheduler_cls.rpartition(".")[2]]
        return AsyncScheduler if self.async_scheduling else Scheduler


# What the rig calls


def arguments(setup):
    config = Bag(
        scheduler_config=SchedulerConfig(
            scheduler_cls="fairgate_scheduler.FairgateScheduler",
            policy=setup.policy,
            async_scheduling=setup.overlap,
            enable_chunked_prefill=setup.chunked,
            long_prefill_token_threshold=setup.chunk,
            max_num_batched_tokens=setup.budget,
        ),
        model_config=Bag(runner_type="generate", is_encoder_decoder=False, is_diffusion=False),
        parallel_config=Bag(pipeline_parallel_size=1),
        diffusion_config=None,
    )
    return {"vllm_config": config, "setup": setup}


request = Request


def prepare(scheduler, setup):
    pass


def deliver(scheduler, output, sampled, loaded):
    scheduler.finished_recving_kv_req_ids |= loaded
    return scheduler.update_from_output(output, sampled)


def _take_tokens(scheduler, output, sampled):
    for name, scheduled in output.num_scheduled_tokens.items():
        if not (request := scheduler.requests.get(name)):
            continue
        request.num_in_flight_tokens -= scheduled
        request.extend(sampled[name])
        if request.num_stale_output_tokens:
            request.num_stale_output_tokens -= scheduled
        elif scheduler.placeholders_per_step and sampled[name]:
            request.num_output_placeholders -= 1
            settled = request.num_computed_tokens - request.num_output_placeholders
            scheduler.kv_cache_manager.publish(request, settled)
        if request.num_output_tokens == request.max_tokens:
            scheduler.finish(request)
        yield name, sampled[name]
