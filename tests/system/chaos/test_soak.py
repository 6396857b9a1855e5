"""Ordinary clients beside ones that leave or stall: nothing may pile up."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import psutil
import pytest

from tests.system.chaos.rude import LEAVING, LIMITS, STALLING, Rude

# From the second fifth of the run to the last. The first warms up.
MOST_GROWTH = {"MiB": 3, "tasks": 6, "sockets": 6, "descriptors": 6}


def measure(replica):
    process = psutil.Process(replica.process.pid)
    return {
        "MiB": process.memory_info().rss / 2**20,
        "tasks": replica.metric("tasks"),
        "sockets": len(process.net_connections("all")),
        "descriptors": process.num_fds(),
    }


@pytest.mark.timeout(0)  # each of its waits has a limit
def test_nothing_piles_up_under_clients_that_leave_or_stall(lab, stage, pytestconfig):
    minutes = pytestconfig.getoption("minutes")
    fifth = max(3, round(2 * minutes))  # samples
    rude, stop = Rude(lab), threading.Event()
    site = stage(rude.models + LIMITS, size=2, pool="capacity = 6")

    def pester(manner, replica):
        dice, times = random.Random(0), 0
        while not stop.wait(0.2):
            manner(replica, site.keys[dice.choice(["a1", "b1"])]["key"], dice)
            times += 1
        return times

    samples, manners = [], [(m, r) for m in LEAVING + STALLING for r in site.replicas]
    with site.trial(clients={"a1": 2, "b1": 4}, pause=0.1), ThreadPoolExecutor(12) as threads:
        runs = [threads.submit(pester, *each) for each in manners]
        try:
            start, step = time.monotonic(), 60 * minutes / (5 * fifth)
            for number in range(1, 5 * fifth + 1):
                time.sleep(max(0, start + number * step - time.monotonic()))
                samples.append([measure(replica) for replica in site.replicas])
                for run in filter(lambda run: run.done(), runs):
                    run.result()
        finally:
            stop.set()

    times = dict.fromkeys(LEAVING + STALLING, 0)
    for (manner, _), run in zip(manners, runs, strict=True):
        times[manner] += run.result()
    print({manner.__name__: count for manner, count in times.items()})
    grown = []
    for number, series in enumerate(zip(*samples, strict=True)):
        for name, most in MOST_GROWTH.items():
            fifths = [
                median(s[name] for s in series[n : n + fifth]) for n in range(0, 5 * fifth, fifth)
            ]
            print(f"replica {number}, {name}:", *(f"{each:.1f}" for each in fifths))
            grown += [name] * (fifths[-1] - fifths[1] > most)
    assert all(times.values())
    assert grown == []
    assert site.reported("flood").requests == len(rude.flood.seen)
    # One that leaves at once may do so between the gateway's call and the upstream's reading it.
    assert len(rude.silent.seen) <= site.reported("silent").requests <= times[LEAVING[1]]
