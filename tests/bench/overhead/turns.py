"""Whose turn it is, and the ways to spend one: a timed block, a load, a wait for quiet."""

import asyncio
import sys
import time

from .client import connect

CONNECTIONS = 32
DISCARDED_SAMPLES = 3
BLOCK_SECONDS = 0.25
QUIET_WINDOW_SECONDS = 0.02
QUIET_CPU_SHARE = 0.1
QUIET_WINDOWS_AT_MOST = 150


def turns(title, targets, rounds):
    print(f"{title} ", end="", file=sys.stderr, flush=True)
    started = time.monotonic()
    for number in range(rounds):
        rotations, first = divmod(number, len(targets))
        order = targets[first:] + targets[:first]
        yield from reversed(order) if rotations % 2 else order
        print(".", end="", file=sys.stderr, flush=True)
    print(f" {time.monotonic() - started:.0f} s", file=sys.stderr)


async def block(target, workload, least_samples):
    """Returns the latencies of requests sent one after another."""
    async with connect(target, workload) as connection:
        for _ in range(DISCARDED_SAMPLES):
            await connection.call()
        samples = []
        deadline = time.monotonic() + BLOCK_SECONDS
        while len(samples) < least_samples or time.monotonic() < deadline:
            samples.append(await connection.call())
        return samples


async def load(target, workload, seconds):
    """Keeps every connection busy, for one request at least. Returns how many reads it took."""
    deadline = time.monotonic() + seconds

    async def keep_busy():
        async with connect(target, workload) as connection:
            await connection.call()
            while time.monotonic() < deadline:
                await connection.call()
            return connection.reads

    return sum(await asyncio.gather(*(keep_busy() for _ in range(CONNECTIONS))))


async def settle(target, least_seconds):
    await asyncio.sleep(least_seconds)
    for _ in range(QUIET_WINDOWS_AT_MOST):
        before = target.process.cpu_seconds()
        await asyncio.sleep(QUIET_WINDOW_SECONDS)
        if target.process.cpu_seconds() - before < QUIET_WINDOW_SECONDS * QUIET_CPU_SHARE:
            return
