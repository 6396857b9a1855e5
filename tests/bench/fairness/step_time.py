"""An Azure trace as the owner, beside the long prompts of the Mooncake trace."""

from fairgate.toolkit.replay.cluster import Hardware
from fairgate.toolkit.replay.history import percentile, waits
from fairgate.toolkit.replay.run import replay
from fairgate.toolkit.replay.traces import read_trace
from fairgate.toolkit.replay.workload import Client, Tenant

from .setting import LARGE, SHARES, SMALL, Result, cluster

TARGET = (
    "the p99 of the owner's time to the first token, and of its time between tokens, are at most "
    "twice those on an idle pool"
)
FILES = ("azure-conversation.csv", "azure-code.csv", "mooncake-conversation.jsonl")
CAPACITY, UPSTREAMS, SECONDS = 128, 2, 1200


def run(data):
    *owners, mooncake = (
        [request for request in read_trace(data / name) if request.at < SECONDS] for name in FILES
    )
    for name, trace in zip(("conversation", "code"), owners, strict=True):
        owner = Client(Tenant(LARGE), "owner", trace)
        idle = replay(cluster(CAPACITY, UPSTREAMS), [owner]).outcomes
        for role, stock in (("target", False), ("control", True)):
            pool = cluster(CAPACITY, UPSTREAMS, hardware=Hardware(stock=stock), reclaim="engine")
            busy = replay(pool, [owner, Client(Tenant(SMALL), "other", mooncake, corpus=1)])
            case = f"Azure {name} owns {SHARES[LARGE]:.2%}{': stock engine' * stock}"
            yield _result(case, idle, busy.outcomes, owner, role)


def _result(case, idle, outcomes, owner, role):
    ours = [each for each in outcomes if each.client is owner]
    theirs = [each for each in outcomes if each.client is not owner]
    # The other tenant's backlog outlasts the owner's trace, and only their common time counts.
    end = max(each.ended for each in ours)
    used = [
        sum(each.step_seconds for each in group if each.ended <= end) for group in (ours, theirs)
    ]
    answered = sum(each.fate == "answered" for each in theirs)
    gap, idle_gap = _p99_gap(ours), _p99_gap(idle)
    figures = (
        f"step time {used[0] / sum(used):.1%} and {used[1] / sum(used):.1%}; the owner's p99 "
        f"to the first token {_p99_wait(ours):.2f} s (idle {_p99_wait(idle):.2f} s), between "
        f"tokens {gap:.3f} s (idle {idle_gap:.3f} s); Mooncake: {answered:,} of "
        f"{len(theirs):,} answered"
    )
    holds = gap <= 2 * idle_gap and _p99_wait(ours) <= 2 * _p99_wait(idle)
    return Result(case, figures, holds, role)


def _p99_wait(outcomes):
    return percentile(waits(outcomes), 99)


def _p99_gap(outcomes):
    """Of each answer's mean time between tokens."""
    means = [
        (each.ended - each.first_token) / (each.request.output - 1)
        for each in outcomes
        if each.fate == "answered" and each.request.output > 1
    ]
    return percentile(sorted(means), 99)
