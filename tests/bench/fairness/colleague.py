"""One key floods its organisation's queue, and a colleague sends a single request."""

from random import Random

from fairgate.admission.fairshare.scheduler import Scheduler
from fairgate.toolkit.replay.run import replay
from fairgate.toolkit.replay.workload import Client, Tenant

from . import workloads
from .setting import LARGE, SMALL, Result, cluster

TARGET = "a colleague's request starts at its organisation's next release, behind 500 queued"
FILES = ()
QUEUED = 500
# Far more than the whole flood will cost.
PAST_USAGE = 100.0


def releases_waited(capacity, team, key, seed):
    """How many of the organisation's requests ended from the colleague's arrival to its grant."""
    random = Random(seed)
    pool = cluster(capacity, 1, max_wait=86_400.0)
    scheduler = Scheduler(pool.policy)
    scheduler.charge(SMALL, team, key, PAST_USAGE, 0.0)
    flood = [workloads.chat(random) for _ in range(QUEUED + 100)]
    single = workloads.chat(random, at=random.uniform(5, 30))
    colleague = Client(Tenant(SMALL, team), key, [single])
    # The other organisation uses all of its own share, so there is nothing to borrow.
    others = [
        Client(Tenant(LARGE), "job", workloads.long_answers(random), closed_loop=True, until=60)
        for _ in range(capacity * 2)
    ]
    clients = [*others, Client(Tenant(SMALL, "lab"), "flood", flood), colleague]
    outcomes = replay(pool, clients, scheduler=scheduler).outcomes
    late = next(each for each in outcomes if each.client is colleague)
    ahead = [each for each in outcomes if each.client.tenant.org == SMALL and each is not late]
    assert sum(each.granted > late.arrived for each in ahead) >= QUEUED
    # Requests that end in the same step of the engine are one release.
    return len({each.ended for each in ahead if late.arrived < each.ended <= late.granted})


def run(data, seeds=10):
    for capacity, reserved in ((5, "1 slot"), (16, "3 slots"), (64, "12 slots")):
        yield _result(f"{reserved}, same team", capacity, "lab", "colleague", seeds)
        yield _result(f"{reserved}, another team", capacity, "office", "colleague", seeds)
    yield _result("3 slots: first come, first served", 16, "lab", "flood", seeds, "control")


def _result(case, capacity, team, key, seeds, role="target"):
    most = max(releases_waited(capacity, team, key, seed) for seed in range(seeds))
    return Result(case, f"starts at release {most} at the latest", most <= 1, role)
