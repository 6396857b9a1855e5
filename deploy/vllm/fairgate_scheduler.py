# SPDX-License-Identifier: MIT
"""Lets vLLM pause borrowers when the owner of a share is waiting. Part of Fairgate.

Put this file's folder on vLLM's PYTHONPATH, and start vLLM with

    --scheduling-policy priority --scheduler-cls fairgate_scheduler.FairgateScheduler

An *owner* is a request with a priority below 10, and a *borrower* is any other. vLLM's own
scheduler still does all the scheduling. Before each of its steps, these rules apply:

1. Room is made for the owners that could start in this step if only they had a sequence slot and
   KV blocks. An owner that also waits for something else gets none yet.
2. The worst borrowers are paused, and no more of them than it takes. If all of them together would
   not be enough, none is.
3. No borrower starts or resumes until those owners have read their prompts. A long prompt takes
   its blocks a chunk at a time, so the room would look free meanwhile.

A pause is vLLM's own preemption: the request keeps its output, queues again and carries on later.
"""

from __future__ import annotations

import copy
import inspect
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

# Nothing is imported from vLLM up here, so that a module that moves cannot stop an engine.
if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

BORROWER_PRIORITY = 10

# vLLM gives a handler only to the loggers under its own name.
logger = logging.getLogger("vllm.fairgate")


class FairgateScheduler:
    """Builds the scheduler that vLLM would have used, and adds reclaim to it where that is safe.

    This is no subclass because the right parent depends on the engine: asynchronous scheduling
    has a class of its own, and so have diffusion models.
    """

    def __new__(cls, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> Any:
        scheduler = _stock_class(vllm_config)(vllm_config, *args, **kwargs)
        try:
            obstacle = _obstacle(scheduler)
        except Exception as error:
            obstacle = f"this version of vLLM has other internals ({error})"
        if obstacle:
            _log_off(obstacle)
            return scheduler
        scheduler.schedule = _Reclaimer(scheduler).schedule
        logger.info(
            "Fairgate reclaim is ON, over vLLM's %s: requests with a priority of %d or more"
            " pause when a lower number waits for a sequence slot or KV blocks.",
            type(scheduler).__name__,
            BORROWER_PRIORITY,
        )
        return scheduler


def _stock_class(vllm_config: VllmConfig) -> Any:
    settings = copy.copy(vllm_config.scheduler_config)
    settings.scheduler_cls = None
    if getattr(vllm_config, "diffusion_config", None) is not None:
        # vLLM fills this in itself, but only if the operator has named no class.
        name = "DiffusionAsyncScheduler" if settings.async_scheduling else "DiffusionScheduler"
        settings.scheduler_cls = f"vllm.v1.core.sched.diffusion_scheduler.{name}"
    return settings.get_scheduler_cls()


def _log_off(reason: str, *, traceback: bool = False) -> None:
    logger.error(
        "Fairgate reclaim is OFF: %s. This engine schedules as stock vLLM does,"
        " so owners will wait for borrowers to finish.",
        reason,
        exc_info=traceback,
    )


# Whether reclaim is safe on this engine

_ATTRIBUTES = (
    "block_size",
    "hash_block_size",
    "kv_cache_manager.watermark_blocks",
    "lora_config",
    "max_model_len",
    "max_num_active_reqs",
    "max_num_scheduled_tokens",
    "num_lookahead_tokens",
    "num_waiting_for_streaming_input",
    "pause_state",
    # Without this one, the workers would not hear of a preemption made between two steps.
    "reset_preempted_req_ids",
    "running",
    "schedule",
    "scheduler_config.enable_chunked_prefill",
    "scheduler_config.long_prefill_token_threshold",
)
# Each method must start with these parameters, and must need no others.
_METHODS = {
    "_preempt_request": "request timestamp",
    "kv_cache_manager.block_pool.get_num_free_blocks": "",
    "kv_cache_manager.coordinator.get_num_blocks_to_allocate": (
        "request_id num_tokens new_computed_blocks num_encoder_tokens total_computed_tokens"
        " num_local_computed_tokens num_tokens_main_model apply_admission_cap prefill_end"
    ),
    "kv_cache_manager.get_blocks": "request_id",
    "kv_cache_manager.get_computed_blocks": "request",
    "waiting.add_request": "request",
    "waiting.peek_request": "",
    "waiting.remove_requests": "requests",
}
# These draw on the one block pool, and can say what a request needs without allocating it.
_CACHE_KINDS = {
    "ChunkedLocalAttentionManager",
    "FullAttentionManager",
    "MambaManager",
    "SlidingWindowManager",
}


def _obstacle(scheduler: Scheduler) -> str | None:
    """Why this engine must be left alone, if it must. Raises where an internal is missing."""
    config = scheduler.vllm_config
    if config.scheduler_config.policy != "priority":
        return "vLLM was started without --scheduling-policy priority"
    caches = scheduler.kv_cache_manager.coordinator.single_type_managers
    unknown_caches = sorted({type(cache).__name__ for cache in caches} - _CACHE_KINDS)
    unsupported = {
        "a model that generates no text": config.model_config.runner_type != "generate",
        "an encoder-decoder model": config.model_config.is_encoder_decoder,
        "a diffusion model": config.model_config.is_diffusion,
        # With a connector, blocks can outlive a pause, and a request can wait for a transfer.
        "a KV connector": scheduler.connector is not None,
        "an encoder cache connector": scheduler.ec_connector is not None,
        "an auxiliary output connector": scheduler.aux_output_connector is not None,
        # A victim's slot would be reused while later stages still work on it. Never tried.
        "pipeline parallelism": config.parallel_config.pipeline_parallel_size > 1,
        f"this kind of KV cache ({', '.join(unknown_caches)})": unknown_caches,
    }
    for feature, in_use in unsupported.items():
        if in_use:
            return f"it does not support {feature}"
    _require_internals(scheduler)
    return None


def _require_internals(scheduler: Scheduler) -> None:
    attrgetter(*_ATTRIBUTES)(scheduler)
    for path, names in _METHODS.items():
        expected = names.split()
        signature = inspect.signature(attrgetter(path)(scheduler))
        found = list(signature.parameters.values())
        known, added = found[: len(expected)], found[len(expected) :]
        if [each.name for each in known] != expected or any(
            each.default is each.empty for each in added
        ):
            raise TypeError(f"{path} takes ({', '.join(signature.parameters)})")


# Acting on the scheduler


class _Reclaimer:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._stock_schedule = scheduler.schedule
        self._starting: list[Request] = []  # owners that were given room and have yet to fill it

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        try:
            victims, held_back = self._decide()
        except Exception:
            # Deciding changes nothing in the scheduler, so it can go on without us.
            self._scheduler.schedule = self._stock_schedule
            _log_off("it met an error", traceback=True)
            victims, held_back = [], []
        if not held_back:
            return self._stock_schedule(*args, **kwargs)
        for victim in victims:
            self._pause(victim)
        self._scheduler.waiting.remove_requests(held_back)
        try:
            return self._stock_schedule(*args, **kwargs)
        finally:
            for request in held_back:
                self._scheduler.waiting.add_request(request)

    def _decide(self) -> tuple[list[Request], list[Request]]:
        """The victims to pause, and all the borrowers to keep out of this step, victims too."""
        waiting = self._scheduler.waiting
        victims: list[Request] = []
        if self._starting:
            self._starting = list(filter(_is_starting, self._starting))
        if waiting and not _is_borrower(waiting.peek_request()):
            owners, victims = _plan(self._scheduler)
            if victims:
                self._starting += owners
        if not self._starting:
            return [], []
        return victims, victims + list(filter(_is_borrower, waiting))

    def _pause(self, victim: Request) -> None:
        # An error here is not caught. A request left half preempted could go on to read blocks
        # that now belong to someone else.
        self._scheduler.running.remove(victim)
        self._scheduler._preempt_request(victim, time.monotonic())
        logger.debug("Fairgate paused %s (priority %d)", victim.request_id, victim.priority)


def _is_borrower(request: Request) -> bool:
    return bool(request.priority >= BORROWER_PRIORITY)


def _is_starting(owner: Request) -> bool:
    if owner.status.name == "RUNNING":
        return bool(owner.is_prefill_chunk)
    return not owner.is_finished()


# Deciding. From here on the scheduler is only read.


class _Use(NamedTuple):
    """What one request takes in the coming step, beside its slot."""

    request: Request
    tokens: int
    new_blocks: int
    # Blocks that exist already, one list for each kind of layer. Other requests may share them.
    blocks: Sequence[Sequence[KVCacheBlock]]


class _Room:
    """What would be left in the coming step, as requests are added and removed on paper."""

    def __init__(self, scheduler: Scheduler, running: Sequence[_Use]) -> None:
        cache = scheduler.kv_cache_manager
        self._slots: int = scheduler.max_num_active_reqs - scheduler.num_waiting_for_streaming_input
        self._watermark: int = cache.watermark_blocks
        self._chunked: bool = scheduler.scheduler_config.enable_chunked_prefill
        self._requests = len(running)
        self._tokens: int = scheduler.max_num_scheduled_tokens - sum(use.tokens for use in running)
        self._blocks: int = cache.block_pool.get_num_free_blocks()
        self._blocks -= sum(use.new_blocks for use in running)
        self._added_references: Counter[int] = Counter()

    def suffices(self) -> bool:
        # vLLM waives its reserve of blocks for a request that would run alone.
        reserve = self._watermark if self._requests > 1 else 0
        return self._requests <= self._slots and self._blocks >= reserve

    def has_tokens_for(self, last_added: _Use) -> bool:
        return self._tokens + last_added.tokens > 0 if self._chunked else self._tokens >= 0

    def add(self, use: _Use) -> None:
        self._count(use, 1)

    def remove(self, use: _Use) -> None:
        self._count(use, -1)

    def _count(self, use: _Use, sign: int) -> None:
        self._requests += sign
        self._tokens -= sign * use.tokens
        self._blocks -= sign * use.new_blocks
        for block in _real_blocks(use.blocks):
            before = block.ref_cnt + self._added_references[block.block_id]
            self._added_references[block.block_id] += sign
            # A block is taken by its first user, and freed by its last.
            if 0 in (before, before + sign):
                self._blocks -= sign


def _plan(scheduler: Scheduler) -> tuple[list[Request], list[Request]]:
    """The owners that can start in this step, and the borrowers that must pause for them."""
    if scheduler.pause_state.name != "UNPAUSED" or not any(map(_is_borrower, scheduler.running)):
        return [], []
    running = [_running_use(scheduler, request) for request in scheduler.running]
    room = _Room(scheduler, running)
    candidates = []
    for use in running:
        if _is_ending(use.request):
            room.remove(use)  # its room comes a step later, and costs nobody anything
        elif _is_borrower(use.request):
            candidates.append(use)
    candidates.sort(key=lambda use: (use.request.priority, use.request.arrival_time))

    owners: list[Request] = []
    victims: list[_Use] = []
    for owner in _waiting_uses(scheduler):
        room.add(owner)
        while candidates and not room.suffices():
            victims.append(candidates.pop())
            room.remove(victims[-1])
        if not (room.suffices() and room.has_tokens_for(owner)):
            room.remove(owner)
            break  # vLLM admits nobody past a request that does not fit
        owners.append(owner.request)
    return owners, _spare_the_needless(room, victims) if owners else []


def _spare_the_needless(room: _Room, victims: list[_Use]) -> list[Request]:
    """A large victim can make smaller ones needless, and so can an owner that was given up on."""
    needed = []
    for victim in reversed(victims):
        room.add(victim)
        if not room.suffices():
            room.remove(victim)
            needed.append(victim.request)
    return needed


def _is_ending(request: Request) -> bool:
    """Whether its last token is being computed, which only asynchronous scheduling can see."""
    in_flight = request.num_output_placeholders > 0
    return bool(in_flight and request.num_output_tokens + 1 >= request.max_tokens)


def _running_use(scheduler: Scheduler, request: Request) -> _Use:
    done = request.num_computed_tokens
    wanted = request.num_tokens_with_spec + request.num_output_placeholders - done
    tokens = min(_chunk(scheduler, wanted), scheduler.max_num_scheduled_tokens)
    held = scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
    no_hits: list[list[KVCacheBlock]] = [[] for _ in held]
    return _Use(
        request, tokens, _blocks_for(scheduler, request, done + tokens, done, no_hits), held
    )


def _waiting_uses(scheduler: Scheduler) -> Iterator[_Use]:
    """What each ready owner needs for its whole prompt, given that those before it start."""
    coming: set[bytes] = set()  # the prefixes that the earlier ones will put in the cache
    for owner in _ready_owners(scheduler):
        hits, cached, _ = scheduler.kv_cache_manager.get_computed_blocks(owner)
        blocks = _blocks_for(scheduler, owner, owner.num_tokens, cached, hits.blocks)
        shared = _shared_tokens(scheduler, owner, coming)
        if shared > cached:
            blocks -= _blocks_for(scheduler, owner, shared, cached, hits.blocks)
        else:
            # vLLM's figure includes the cached blocks that nobody holds. The room counts those.
            blocks -= sum(block.ref_cnt == 0 for block in _real_blocks(hits.blocks))
        tokens = _chunk(scheduler, owner.num_tokens - max(cached, shared))
        yield _Use(owner, tokens, max(blocks, 0), hits.blocks)
        coming.update(owner.block_hashes)


def _ready_owners(scheduler: Scheduler) -> Iterator[Request]:
    """The waiting owners in vLLM's order, without those that it would pass over anyway."""
    adapters = {each.lora_request.lora_int_id for each in scheduler.running if each.lora_request}
    for owner in takewhile(lambda each: not _is_borrower(each), scheduler.waiting):
        if not _is_ready(owner):
            continue
        if scheduler.lora_config and owner.lora_request:
            if len(adapters | {owner.lora_request.lora_int_id}) > scheduler.lora_config.max_loras:
                continue
            adapters.add(owner.lora_request.lora_int_id)
        yield owner


def _is_ready(owner: Request) -> bool:
    if owner.status.name == "WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR":
        # The status lags: vLLM looks at the grammar only once a slot is free.
        grammar = owner.structured_output_request.grammar
        return grammar is not None and not isinstance(grammar, Exception)
    return owner.status.name in ("WAITING", "PREEMPTED") and not owner.num_stale_output_tokens


def _shared_tokens(scheduler: Scheduler, owner: Request, prefixes: set[bytes]) -> int:
    hashes = sum(1 for _ in takewhile(prefixes.__contains__, owner.block_hashes))
    # Only whole blocks are shared, and the last token is always computed.
    tokens = min(hashes * scheduler.hash_block_size, owner.num_tokens - 1)
    return int(tokens - tokens % scheduler.block_size)


def _chunk(scheduler: Scheduler, tokens: int) -> int:
    return min(tokens, scheduler.scheduler_config.long_prefill_token_threshold or tokens)


def _blocks_for(
    scheduler: Scheduler,
    request: Request,
    tokens: int,
    computed: int,
    hits: Sequence[Sequence[KVCacheBlock]],
) -> int:
    """How many free blocks it takes to bring the request up to that many tokens."""
    count: int = scheduler.kv_cache_manager.coordinator.get_num_blocks_to_allocate(
        request_id=request.request_id,
        num_tokens=min(tokens + scheduler.num_lookahead_tokens, scheduler.max_model_len),
        new_computed_blocks=hits,
        num_encoder_tokens=0,
        total_computed_tokens=computed,
        num_local_computed_tokens=computed,
        num_tokens_main_model=min(tokens, scheduler.max_model_len),
        # Asked this way, a Mamba cache only answers. Otherwise it also books a checkpoint.
        apply_admission_cap=True,
        prefill_end=max(request.num_prompt_tokens, request.num_tokens - 1),
    )
    return max(count, 0)


def _real_blocks(groups: Iterable[Sequence[KVCacheBlock]]) -> Iterator[KVCacheBlock]:
    # A null block stands for positions that have left a sliding window.
    return (block for group in groups for block in group if not block.is_null)
