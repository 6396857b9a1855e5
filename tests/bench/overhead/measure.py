"""The measurements, and how they stay fair when everything shares two cores.

All targets run for the whole benchmark and take turns. The order rotates each round and
reverses after each full rotation, so a drift in the machine's speed reaches all of them and
none always follows the same neighbour.

A turn is a block of requests, not a single one. Alternating request by request would hand one
target's trailing work, and the caches it emptied, to the next target's sample. So a block drops
its first samples, lasts long enough to hold the target's own periodic work (a journal flush
belongs in the gateway's p99), and is followed by a wait until that target is quiet.

Added latency is a percentile of a target's samples minus the same percentile of the direct
call's, with one request in flight. CPU is user plus system time of the target's process tree,
from the start of a turn until it is quiet again, so deferred accounting is paid for. CPU per
event includes a share of opening and closing the stream; a target too slow for the engine's pace
reads several events at once, which can only flatter it. No process is pinned to a core.
"""

import asyncio
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

from .crowd import crowd
from .turns import block, load, settle, turns
from .workloads import AGENT, SMALL, Streamed

# The least wait after a turn: for a journal flush, and for a batch to reach the store.
FLUSH_SECONDS = 0.12
STORE_SECONDS = 1.2


@dataclass(frozen=True)
class Plan:
    latency_rounds: int
    # A slow target's block is stretched until it has this many samples.
    block_samples: int
    cpu_rounds: int
    load_seconds: float
    events: int


FULL = Plan(latency_rounds=20, block_samples=30, cpu_rounds=8, load_seconds=1.5, events=200)
QUICK = Plan(latency_rounds=3, block_samples=10, cpu_rounds=1, load_seconds=1.0, events=100)


async def measure(direct, proxies, plan):
    """Returns each target's figures by its name. The direct call has latencies only."""
    figures = defaultdict(dict)

    def record(measured):
        for target, values in measured.items():
            figures[target.name] |= values

    everyone = [direct, *proxies]
    await asyncio.sleep(STORE_SECONDS)
    record({p: {"ready_s": p.ready_seconds, "idle_mb": p.process.resident_mb()} for p in proxies})
    await warm_up(everyone)
    record(await latency("small", SMALL, everyone, plan))
    record(await latency("agent", AGENT, everyone, plan))
    record(await request_cpu(proxies, plan))
    record(await event_cpu(proxies, plan))
    record({p: {"loaded_mb": p.process.resident_mb()} for p in proxies})
    record({p: await crowd(p) for p in proxies if p.name == "fairgate"})
    return dict(figures)


async def warm_up(targets):
    for target in turns("warm-up", targets, 1):
        await load(target, SMALL, 0.5)
        await load(target, Streamed(10), 0)
        await block(target, AGENT, 5)
        await settle(target, FLUSH_SECONDS)


async def latency(label, workload, targets, plan):
    """The first target is the one that the others are compared with."""
    samples = defaultdict(list)
    for target in turns(f"latency of the {label} request", targets, plan.latency_rounds):
        samples[target] += await block(target, workload, plan.block_samples)
        await settle(target, FLUSH_SECONDS)
    figures = {target: {f"{label}_samples": len(samples[target])} for target in targets}
    for rank in (50, 99):
        ms = {t: percentile(samples[t], rank) * 1e3 for t in targets}
        for target in targets:
            figures[target][f"{label}_p{rank}_ms"] = ms[target]
        for target in targets[1:]:
            figures[target][f"{label}_added_p{rank}_ms"] = ms[target] - ms[targets[0]]
    return figures


def percentile(samples, rank):
    return statistics.quantiles(samples, n=100, method="inclusive")[rank - 1]


async def request_cpu(targets, plan):
    costs = await cost("CPU per request", SMALL, targets, plan.cpu_rounds, plan.load_seconds)
    return {
        target: {"request_cpu_us": c.cpu / c.calls * 1e6, "requests_per_s": c.calls / c.seconds}
        for target, c in costs.items()
    }


async def event_cpu(targets, plan):
    costs = await cost("CPU per streamed event", Streamed(plan.events), targets, plan.cpu_rounds, 0)
    return {
        target: {
            "event_cpu_us": c.cpu / (c.calls * plan.events) * 1e6,
            "events_per_read": c.calls * plan.events / c.reads,
        }
        for target, c in costs.items()
    }


@dataclass
class Cost:
    cpu: float = 0
    seconds: float = 0
    calls: int = 0
    reads: int = 0


async def cost(title, workload, targets, rounds, seconds):
    costs = defaultdict(Cost)
    for target in turns(title, targets, rounds):
        total = costs[target]
        cpu, calls, started = target.process.cpu_seconds(), target.requests, time.monotonic()
        total.reads += await load(target, workload, seconds)
        total.seconds += time.monotonic() - started
        await settle(target, STORE_SECONDS)
        total.cpu += target.process.cpu_seconds() - cpu
        total.calls += target.requests - calls
    return costs
