"""Whether eight caches behind the router do as well as one cache of their total size."""

from collections import Counter

from msgspec.structs import replace

from fairgate.admission.fairshare.scheduler import Scheduler
from fairgate.toolkit.engine.sequence import Timing
from fairgate.toolkit.replay.cluster import Hardware
from fairgate.toolkit.replay.run import replay
from fairgate.toolkit.replay.traces import read_trace
from fairgate.toolkit.replay.workload import BLOCK_TOKENS, Client, Tenant

from .setting import LARGE, Result, cluster

TARGET = (
    "at least 95% of the hits of one cache of the total size, "
    "and no upstream with more than 1.10 times the mean number of requests"
)
FILES = ("mooncake-conversation.jsonl",)
UPSTREAMS = 8
SLOTS = 32
BLOCKS = 2000
SHARED = (-1, -2, -3, -4)


class LeastLoaded(Scheduler):
    """Is not told what a prompt begins with."""

    def arrive(self, ask, now):
        return super().arrive(replace(ask, prefix=()), now)


def with_shared_opening(requests):
    extra = len(SHARED) * BLOCK_TOKENS
    return [
        each._replace(prompt=each.prompt + extra, blocks=SHARED + each.blocks) for each in requests
    ]


def one_cache(requests, blocks=BLOCKS):
    """The hits of a single engine with the memory, slots and prefill speed of them all."""
    one = Hardware()
    timing = Timing(one.timing.step_seconds, one.timing.prefill_seconds_per_token / UPSTREAMS)
    hardware = Hardware(timing, UPSTREAMS * blocks * BLOCK_TOKENS, UPSTREAMS * one.token_budget)
    return _hits(_outcomes(cluster(UPSTREAMS * SLOTS, 1, hardware=hardware), requests, Scheduler))


def routed(requests, scheduler=Scheduler, blocks=BLOCKS, slots=SLOTS):
    """The hits, and the requests of the busiest upstream over the mean."""
    hardware = Hardware(kv_tokens=blocks * BLOCK_TOKENS)
    pool = cluster(UPSTREAMS * slots, UPSTREAMS, hardware=hardware)
    outcomes = _outcomes(pool, requests, scheduler)
    most = max(Counter(each.engine for each in outcomes).values())
    return _hits(outcomes), most * UPSTREAMS / len(outcomes)


def _outcomes(pool, requests, scheduler):
    clients = [Client(Tenant(LARGE), "key", requests)]
    outcomes = replay(pool, clients, scheduler=scheduler(pool.policy)).outcomes
    assert all(each.fate == "answered" for each in outcomes)
    return outcomes


def _hits(outcomes):
    return sum(each.cached_tokens for each in outcomes) // BLOCK_TOKENS


def run(data):
    trace = read_trace(data / FILES[0])
    for case, requests in (("as it is", trace), ("4 shared blocks", with_shared_opening(trace))):
        best = one_cache(requests)
        yield _result(case, routed(requests), best)
        yield _result(f"{case}: least loaded", routed(requests, LeastLoaded), best, "control")
        yield _result(f"{case}: 4 slots an upstream", routed(requests, slots=4), best, "aside")


def _result(case, measured, best, role="target"):
    hits, skew = measured
    figures = f"{hits / best:.1%} of {best:,} hits, busiest upstream {skew:.2f} times the mean"
    return Result(case, figures, hits >= 0.95 * best and skew <= 1.10, role)
