"""The checks that need a full engine: priority, preemption and slots."""

from msgspec.structs import replace

from fairgate.config.diagnostics import counted
from fairgate.config.schema import Pool
from fairgate.probes import trials
from fairgate.probes.engine import Engine, ProbeError
from fairgate.probes.findings import LOAD_CHECKS, POLICY_FIX, Check, Finding
from fairgate.probes.load import Load, loading
from fairgate.probes.targets import Bounds, Target
from fairgate.probes.trials import Fill
from fairgate.scheduler_class import REPORT_PATH
from fairgate.upstreams.readings import parse_report

_PREEMPTION_FIX = (
    "Write the scheduler class with `fairgate vllm-plugin`, put it on vLLM's PYTHONPATH and add "
    "--scheduler-cls fairgate_scheduler.FairgateScheduler and --middleware "
    'fairgate_scheduler.FairgateReport. Or accept cancelled borrowers, with reclaim = "cancel".'
)
_REPORT_FIX = (
    "Write the class again with `fairgate vllm-plugin`, and add --middleware "
    "fairgate_scheduler.FairgateReport."
)
_RULES = {"slots": "slots", "kv_blocks": "KV blocks", "step_time": "step time"}


async def check_scheduling(engine: Engine, users: list[Target], bounds: Bounds) -> list[Finding]:
    """`users` are all the targets on this engine. What was found before a mishap is kept."""
    parts = {target.pool: target.part for target in users if target.pool}
    found: dict[Check, Finding] = {}
    reason = ""
    try:
        async with loading(engine, bounds.seconds) as load:
            await _try_out(load, parts, bounds.requests, found)
    except TimeoutError:
        what = "the trial did not end" if found else "it could not be filled"
        reason = f"{what} within {bounds.seconds:g} s; raise --timeout"
    except ProbeError as error:
        reason = str(error)
    return [found.get(check) or Finding(check, "unknown", reason) for check in LOAD_CHECKS]


def cancels_instead(pool: Pool) -> Finding | None:
    if pool.reclaim != "cancel":
        return None
    return Finding("preemption", "skipped", 'the pool has reclaim = "cancel", and needs none')


async def with_rules(engine: Engine, preemption: Finding) -> Finding:
    """Adds to the finding which rules are in force, by the scheduler class's own report."""
    try:
        answer = await engine.get(REPORT_PATH)
    except ProbeError as error:
        return replace(preemption, detail=f"{preemption.detail}; no report of its rules: {error}")
    report, status, fix = (
        parse_report(answer.status, answer.body),
        preemption.status,
        preemption.fix,
    )
    if report is None and status == "ok":
        status, fix = "warning", _REPORT_FIX
        rules = "rules in force: slots; it does not report sharing KV blocks or step time"
    elif report is None:
        rules = "it reports no rules of the scheduler class"
    elif off := next((rank.off for rank in report.ranks if not rank.rules), None):
        rules = f"rules in force: none, as {engine.shown(off)}"
    else:
        shared = [r for name, r in _RULES.items() if all(name in e.rules for e in report.ranks)]
        rules = f"rules in force: {', '.join(shared) or 'none'}"
    return Finding("preemption", status, f"{preemption.detail}; {rules}", fix)


async def _try_out(
    load: Load, parts: dict[Pool, int], most: int, found: dict[Check, Finding]
) -> None:
    expected, replicas = sum(parts.values()), load.baseline.replicas
    fill = await trials.saturate(load, expected // replicas, most - trials.TRIAL_REQUESTS)
    found["slots"] = judge_slots(Fill(fill.limit, fill.running * replicas), expected)
    if fill.limit is None:
        sent = counted(len(load.streams), "request")
        raise ProbeError(f"{sent} did not fill it; raise --max-concurrency")
    if not await trials.orders_by_priority(load):
        detail = "it ignores priorities, and serves requests in the order they came"
        found["priority"] = Finding("priority", "failed", detail, POLICY_FIX)
        found["preemption"] = Finding("preemption", "skipped", "it needs the priority policy")
        return
    found["priority"] = Finding(
        "priority", "ok", "the better priority won over the earlier arrival"
    )
    if any(pool.reclaim != "cancel" for pool in parts):
        found["preemption"] = _judge_preemption(await trials.starts_an_owner(load))


def _judge_preemption(owner_started: bool) -> Finding:
    if owner_started:
        detail = "a borrower was paused to let a request at priority 0 start"
        return Finding("preemption", "ok", detail)
    detail = "a request at priority 0 was left waiting while borrowers ran"
    return Finding("preemption", "failed", detail, _PREEMPTION_FIX)


def judge_slots(fill: Fill, expected: int) -> Finding:
    running = counted(fill.running, "request")
    configured = f"the configuration counts on {expected:,}"
    if fill.limit != "slots" and fill.running <= expected:
        if fill.limit is None:
            return Finding("slots", "unknown", f"the probe stopped at {running}, and {configured}")
        detail = f"its KV cache ran out at {running}, and {configured}"
        return Finding("slots", "warning", detail, "Measure it with `fairgate calibrate`.")
    if fill.running == expected:
        return Finding("slots", "ok", f"it runs {running} at once, as configured")
    at_least = "" if fill.limit == "slots" else "at least "
    detail = f"it runs {at_least}{running} at once, but {configured}"
    if fill.running < expected:
        fix = "Lower capacity, or raise --max-num-seqs. `fairgate calibrate` gives the figure."
    else:
        fix = "Raise capacity, unless `fairgate calibrate` shows that KV blocks run out first."
    return Finding("slots", "warning", detail, fix)
