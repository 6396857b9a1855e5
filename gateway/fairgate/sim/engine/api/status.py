"""What the engine reports about itself."""

import json
from collections.abc import Iterator

from fairgate.sim.engine.api.exchange import Json, random_id
from fairgate.sim.engine.job import Choice, Job
from fairgate.sim.engine.runner import Runner
from fairgate.sim.engine.settings import Settings

_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")


def model_list(settings: Settings, created: int) -> Json:
    permission = {
        "id": f"modelperm-{random_id()}",
        "object": "model_permission",
        "created": created,
        "organization": "*",
        "group": None,
        **dict.fromkeys(["allow_sampling", "allow_logprobs", "allow_view"], True),
        **dict.fromkeys(["allow_create_engine", "allow_search_indices"], False),
        **dict.fromkeys(["allow_fine_tuning", "is_blocking"], False),
    }
    card = {
        "object": "model",
        "created": created,
        "owned_by": "vllm",
        "root": "fairgate/simulated",
        "parent": None,
        "max_model_len": settings.context_length,
        "permission": [permission],
    }
    return {"object": "list", "data": [{"id": name, **card} for name in settings.models]}


def state(runner: Runner) -> Json:
    """The queue as it stands, which no real engine shows."""
    totals = runner.totals
    return {
        "running": [_describe(*each) for each in runner.running()],
        "waiting": [_describe(*each) for each in runner.waiting()],
        "preemptions": totals.preemptions,
        "aborted": totals.aborted,
        "finished": totals.finished.total(),
        "prompt_tokens": totals.prompt_tokens,
        "completion_tokens": totals.completion_tokens,
        "running_steps_by_salt": totals.running_steps_by_salt,
    }


def _describe(job: Job, choice: Choice) -> Json:
    priority = choice.sequence.priority
    return {"id": job.id, "priority": priority, "salt": job.salt, "generated": choice.generated}


def metrics(settings: Settings, runner: Runner) -> str:
    lines, declared = [], set()
    for name, labels, value in _samples(settings, runner):
        if name not in declared:
            declared.add(name)
            lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}")
        pairs = ",".join(f"{key}={_quoted(labels[key])}" for key in sorted(labels))
        lines.append(f"vllm:{name}{{{pairs}}} {float(value)}")
    return "\n".join(lines) + "\n"


def _quoted(value: object) -> str:
    return json.dumps(str(value), ensure_ascii=False)


def _samples(settings: Settings, runner: Runner) -> Iterator[tuple[str, Json, float]]:
    totals, pool, waiting = runner.totals, runner.scheduler.pool, len(runner.scheduler.waiting)
    model: Json = {"model_name": settings.models[0]}
    usual = model | {"engine": 0}
    yield "num_requests_running", usual, len(runner.running())
    yield "num_requests_waiting", usual, waiting
    yield "num_requests_waiting_by_reason", usual | {"reason": "capacity"}, waiting
    yield "num_requests_waiting_by_reason", usual | {"reason": "deferred"}, 0
    yield "kv_cache_usage_perc", usual, 1 - pool.free / pool.capacity
    yield "prefix_cache_queries_total", usual, totals.prompt_tokens
    yield "prefix_cache_hits_total", usual, totals.cached_tokens
    yield "num_preemptions_total", usual, totals.preemptions
    yield "prompt_tokens_total", usual, totals.prompt_tokens
    yield "generation_tokens_total", usual, totals.completion_tokens
    # As in vLLM, a client that leaves does not show under "abort".
    for reason in _FINISH_REASONS:
        yield "request_success_total", usual | {"finished_reason": reason}, totals.finished[reason]
    yield "admission_rejections_total", model | {"reason": "max_num_queued_reqs"}, totals.rejected
    yield "admission_rejections_total", model | {"reason": "max_num_queued_tokens"}, 0
    yield "cache_config_info", _cache_labels(settings), 1


def _cache_labels(settings: Settings) -> Json:
    config = settings.scheduler
    tokens = config.kv_blocks * config.block_size
    return {
        "engine": 0,
        "block_size": config.block_size,
        "enable_prefix_caching": True,
        "kv_cache_max_concurrency": tokens / settings.context_length,
        "kv_cache_size_tokens": tokens,
        "num_gpu_blocks": config.kv_blocks,
    }
