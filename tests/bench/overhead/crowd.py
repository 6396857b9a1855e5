"""Many streams at once through one process, each checked to its last token."""

import asyncio
import sys

from .client import connect_with_others
from .failure import BenchFailure
from .workloads import Streamed

STREAMS = 2000
EVENTS = 200
SAMPLE_SECONDS = 0.1


async def crowd(target):
    print(f"{STREAMS:,} streams at once", file=sys.stderr)
    workload, running, failures = Streamed(EVENTS), set(), []
    workload.body["seed"] = STREAMS
    everyone = asyncio.Barrier(STREAMS)

    async def stream(number):
        try:
            async with connect_with_others(target, workload, number, everyone) as connection:
                running.add(connection)
                try:
                    await connection.call()
                finally:
                    running.remove(connection)
        except BenchFailure as failure:
            failures.append(failure)

    streams = asyncio.gather(*(stream(number) for number in range(STREAMS)))
    peak_mb = at_once = 0
    while not streams.done():
        await asyncio.wait([streams], timeout=SAMPLE_SECONDS)
        peak_mb = max(peak_mb, target.process.resident_mb())
        at_once = max(at_once, sum(connection.reads > 0 for connection in running))
    streams.result()
    if failures:
        print(f"the first that failed: {failures[0]}", file=sys.stderr)
    return {"crowd_mb": peak_mb, "crowd_failed": len(failures), "crowd_late": STREAMS - at_once}
