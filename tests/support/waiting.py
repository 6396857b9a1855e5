"""Tests wait for conditions, never for durations."""

import asyncio
import time


def until(condition, what="the condition", seconds=30):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


async def eventually(condition, what="the condition", seconds=30):
    """`until`, for a condition that needs the running loop to come true."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.005)
