"""vLLM's own scheduler and cache classes for the rig, with no model loaded.

This runs in vLLM's environment. It reads set-ups and seeds as JSON, replays each pair, and writes
the steps to the file named on its command line.
"""

import copy
import dataclasses
import functools
import json
import sys
import traceback
from pathlib import Path

import torch
from vllm import SamplingParams, __version__
from vllm.config import KVTransferConfig, LoRAConfig, SpeculativeConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.e2e.admission.vllm.rig import BLOCK, Rig, Setup, loadable, replay

ATTENTION = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
MAMBA = {"block_size": BLOCK, "shapes": ((1, 1),), "dtypes": (torch.float32,)}
WINDOW = {"sliding_window": 2 * BLOCK}
# For each kind of cache: its manager's name without "Manager", and its parameters.
CACHES = {
    "": ("FullAttention", {}),
    "sliding window": ("SlidingWindow", WINDOW),
    "replayed window": ("SlidingWindow", WINDOW | {"bounded_replay": True}),
    "draft window": ("DFlashSlidingWindow", WINDOW | {"num_speculative_tokens": 3}),
    "chunked attention": ("ChunkedLocalAttention", {"attention_chunk_size": 2 * BLOCK}),
    "ring": ("CircularBuffer", {}),
    "pooled tail": ("KpoolTail", {"sliding_window": BLOCK}),
    "R-SWA": ("RSWA", {"rswa_window": BLOCK}),
    "sink": ("SinkFullAttention", {"sink_len": BLOCK}),
    "Mamba": ("Mamba", {}),
}


class NotInThisVersion(Exception):
    pass


def _group(layer, cache):
    kind, parameters = CACHES[cache]
    if not hasattr(managers, f"{kind}Manager"):
        raise NotInThisVersion(f"{kind}Manager")
    manager = getattr(managers, f"{kind}Manager")
    if hasattr(caches, "KVCacheGroupSpec"):  # up to 0.34, the spec's type picks the manager
        if kind == "SinkFullAttention":
            raise NotInThisVersion("sink manager that vLLM itself can build")
        kind = "SlidingWindowMLA" if "bounded_replay" in parameters else kind
        shape = MAMBA | {"mamba_cache_mode": "align"} if kind == "Mamba" else ATTENTION
        spec = _build(getattr(caches, f"{kind}Spec"), shape | parameters)
        return caches.KVCacheGroupSpec([layer], spec)
    spec = caches.MambaSpec(**MAMBA) if kind == "Mamba" else caches.AttentionSpec(**ATTENTION)
    parameters = parameters | ({"enable_prefix_caching": True} if kind == "Mamba" else {})
    config = caches.ManagerConfig(manager, _build(manager.Params, parameters))
    return caches.KVCacheGroup.from_layers({layer: caches.KVCacheLayerConfig(config, spec)})


def _build(kind, values):
    if unknown := values.keys() - {each.name for each in dataclasses.fields(kind)}:
        raise NotInThisVersion(", ".join(sorted(unknown)))
    return kind(**values)


@functools.cache
def _base_config():
    init_none_hash(sha256)
    # No model runs here, so the platform's demands on kernels do not apply.
    type(current_platform).check_and_update_config = lambda *_: None
    return EngineArgs(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=4096,
        enable_prefix_caching=True,
        scheduler_cls="fairgate_scheduler.FairgateScheduler",
    ).create_engine_config()


def _config(setup):
    # Changed after vLLM has checked it, because checking is slow.
    config = copy.copy(_base_config())
    config.scheduler_config = copy.copy(config.scheduler_config)
    config.cache_config = copy.copy(config.cache_config)
    vars(config.scheduler_config).update(
        policy=setup.policy,
        max_num_seqs=setup.slots,
        max_num_batched_tokens=setup.budget,
        max_num_scheduled_tokens=setup.budget,
        long_prefill_token_threshold=setup.chunk,
        long_prefill_token_threshold_adaptive=setup.adaptive,
        enable_chunked_prefill=setup.chunked,
        watermark=setup.watermark,
        async_scheduling=setup.overlap,
    )
    config.cache_config.block_size = BLOCK
    config.cache_config.num_gpu_blocks = setup.blocks + 1  # one is the null block
    if "Mamba" in setup.second_cache:
        vars(config.cache_config).update(mamba_cache_mode="align", mamba_block_size=BLOCK)
    if setup.offloading or setup.loads:
        config.kv_transfer_config = KVTransferConfig(
            kv_connector="OffloadingConnector",
            kv_role="kv_both",
            kv_connector_extra_config={"cpu_bytes_to_use": 2**22},
        )
    if setup.loads_per_step:
        if not hasattr(config.scheduler_config, "max_async_kv_loads_per_step"):
            raise NotInThisVersion("max_async_kv_loads_per_step")
        config.scheduler_config.max_async_kv_loads_per_step = setup.loads_per_step
    if setup.loras:
        config.lora_config = LoRAConfig(max_loras=setup.loras)
    if setup.drafts:
        config.speculative_config = SpeculativeConfig(
            method="ngram", num_speculative_tokens=setup.drafts
        )
    return config


def arguments(setup):
    config = _config(setup)
    kinds = ["", setup.second_cache] if setup.second_cache else [""]
    groups = [_group(f"layer{n}", kind) for n, kind in enumerate(kinds)]
    cache_config = caches.KVCacheConfig(setup.blocks + 1, [], groups)
    if hasattr(caches, "KVCacheStage"):  # from 0.35
        layers = frozenset(name for group in groups for name in group.layer_names)
        cache_config.global_kv_cache_groups = tuple(groups)
        stage = {"layers": layers} if hasattr(caches.KVCacheStage, "layers") else {}
        cache_config.pipeline_stages = (caches.KVCacheStage(bytes_per_block=128, **stage),)
    return {
        "vllm_config": config,
        "kv_cache_config": cache_config,
        "structured_output_manager": StructuredOutputManager(config),
        "block_size": BLOCK,
    }


def request(job, arrival):
    return Request(
        job.name,
        job.prompt,
        SamplingParams(max_tokens=job.length, ignore_eos=True),
        None,
        arrival_time=arrival,
        priority=job.priority,
        session_id=job.label,
        lora_request=LoRARequest(f"a{job.lora}", job.lora, "unused") if job.lora else None,
        block_hasher=get_request_block_hasher(BLOCK, sha256),
    )


class OffloadingWorker:
    """Answers the offloading connector as its worker would. A transfer takes a few steps."""

    def __init__(self):
        self._jobs = {}  # steps to go, request, whether it is a load

    def step(self, output):
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common

        asked = output.kv_connector_metadata
        for jobs, is_load in ((asked.load_jobs, True), (asked.store_jobs, False)):
            self._jobs |= {n: [n % 4, job.req_id, is_load] for n, job in jobs.items()}
        done, loaded = {}, set()
        for number, (steps, name, is_load) in list(self._jobs.items()):
            flushed = number in (asked.jobs_to_flush or ())
            assert flushed or name not in output.preempted_req_ids, "a store reads freed blocks"
            self._jobs[number][0] -= 1
            if flushed or not steps:
                del self._jobs[number]
                done[number] = 1
                loaded |= {name} if is_load else set()
        return KVConnectorOutput(
            finished_recving=loaded,
            kv_connector_worker_meta=common.OffloadingWorkerMetadata(done) if done else None,
        )


def prepare(scheduler, setup):
    scheduler.worker_of_the_rig = OffloadingWorker() if setup.offloading else None
    if setup.loads:
        vars(scheduler.connector).update(
            get_num_new_matched_tokens=lambda *asked: (loadable(*asked), loadable(*asked) > 0),
            update_state_after_alloc=lambda *_: None,
            build_connector_meta=lambda _: None,
        )


def deliver(scheduler, output, sampled, loaded):
    names = list(sampled)
    fields = {"req_ids": names, "sampled_token_ids": list(sampled.values())}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # not in the latest versions
        fields["req_id_to_index"] = {name: place for place, name in enumerate(names)}
    computed = ModelRunnerOutput(**fields)
    if scheduler.worker_of_the_rig:
        computed.kv_connector_output = scheduler.worker_of_the_rig.step(output)
    elif loaded:
        computed.kv_connector_output = KVConnectorOutput(finished_recving=loaded)
    results = scheduler.update_from_output(output, computed)
    if scheduler.num_spec_tokens and not scheduler.scheduler_config.async_scheduling:
        drafts = [[0] * scheduler.num_spec_tokens for _ in names]
        scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))
    return [(each.request_id, each.new_token_ids) for to in results.values() for each in to.outputs]


def _replay_all(setup, seeds):
    runs = []
    try:
        for seed in range(seeds):
            rig = Rig(sys.modules[__name__], setup)
            runs.append(list(map(vars, replay(rig, seed))))
            rig.scheduler.shutdown()
    except NotInThisVersion as missing:
        return {"missing": str(missing)}
    except Exception:
        return {"error": f"seed {len(runs)}: {traceback.format_exc()}"}
    return {"class": type(rig.scheduler).__name__, "runs": runs, "version": __version__}


def main():
    wanted = json.load(sys.stdin)
    results = {
        name: _replay_all(Setup(**fields), wanted["seeds"])
        for name, fields in wanted["setups"].items()
    }
    Path(sys.argv[1]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
