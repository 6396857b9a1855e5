"""vLLM's own scheduler and cache classes for the rig, with no model loaded.

This runs in vLLM's environment. It reads set-ups and seeds as JSON, replays each pair, and writes
the steps to the file named on its command line.
"""

import copy
import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from vllm import SamplingParams
from vllm.config import LoRAConfig, SpeculativeConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from tests.e2e.vllm.rig import BLOCK, Rig, Setup, replay

ATTENTION = {"block_size": BLOCK, "num_kv_heads": 1, "head_size": 1, "dtype": torch.float32}
SECOND_CACHES = {
    "sliding window": caches.SlidingWindowSpec(**ATTENTION, sliding_window=2 * BLOCK),
    "chunked attention": caches.ChunkedLocalAttentionSpec(
        **ATTENTION, attention_chunk_size=2 * BLOCK
    ),
    "Mamba": caches.MambaSpec(
        block_size=BLOCK, shapes=((1, 1),), dtypes=(torch.float32,), mamba_cache_mode="align"
    ),
}


@functools.cache
def _base_config():
    init_none_hash(sha256)
    return EngineArgs(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=4096,
        enable_prefix_caching=True,
        scheduler_cls="fairgate_scheduler.FairgateScheduler",
    ).create_engine_config()


def _config(setup):
    # Changed after vLLM has checked it, because on a CPU it would turn overlapping off.
    config = copy.deepcopy(_base_config())
    vars(config.scheduler_config).update(
        policy=setup.policy,
        max_num_seqs=setup.slots,
        max_num_batched_tokens=setup.budget,
        max_num_scheduled_tokens=setup.budget,
        long_prefill_token_threshold=setup.chunk,
        enable_chunked_prefill=setup.chunked,
        watermark=setup.watermark,
        async_scheduling=setup.overlap,
    )
    config.cache_config.block_size = BLOCK
    config.cache_config.num_gpu_blocks = setup.blocks + 1  # one is the null block
    if setup.second_cache == "Mamba":
        config.cache_config.mamba_cache_mode = "align"
    if setup.loras:
        config.lora_config = LoRAConfig(max_loras=setup.loras)
    if setup.drafts:
        config.speculative_config = SpeculativeConfig(
            method="ngram", num_speculative_tokens=setup.drafts
        )
    return config


def arguments(setup):
    config = _config(setup)
    specs = [caches.FullAttentionSpec(**ATTENTION)]
    specs += [SECOND_CACHES[setup.second_cache]] if setup.second_cache else []
    groups = [caches.KVCacheGroupSpec([f"layer{n}"], spec) for n, spec in enumerate(specs)]
    return {
        "vllm_config": config,
        "kv_cache_config": caches.KVCacheConfig(setup.blocks + 1, [], groups),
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


def deliver(scheduler, output, sampled):
    names = list(sampled)
    places = {name: place for place, name in enumerate(names)}
    computed = ModelRunnerOutput(names, places, list(sampled.values()))
    results = scheduler.update_from_output(output, computed)
    if scheduler.num_spec_tokens and not scheduler.scheduler_config.async_scheduling:
        drafts = [[0] * scheduler.num_spec_tokens for _ in names]
        scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))
    return [(each.request_id, each.new_token_ids) for to in results.values() for each in to.outputs]


def main():
    backend = SimpleNamespace(arguments=arguments, request=request, deliver=deliver)
    wanted, results = json.load(sys.stdin), {}
    for name, fields in wanted["setups"].items():
        rigs = [Rig(backend, Setup(**fields)) for _ in range(wanted["seeds"])]
        print("replaying", name, flush=True)
        results[name] = {
            "class": type(rigs[0].scheduler).__name__,
            "runs": [list(map(vars, replay(rig, seed))) for seed, rig in enumerate(rigs)],
        }
    Path(sys.argv[1]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
