"""Requests' deadlines share a timer, and each still behaves as its own `asyncio.timeout`."""

import asyncio

import pytest

from fairgate.proxy.deadlines import Deadline, Deadlines


async def wait_forever(deadlines, seconds):
    with Deadline(deadlines, None, seconds):
        await asyncio.Event().wait()


async def test_each_ends_in_its_turn_whichever_began_first():
    deadlines = Deadlines()
    never, later, soon = (
        asyncio.create_task(wait_forever(deadlines, seconds)) for seconds in (3600, 0.2, 0.01)
    )
    for task in (soon, later):
        with pytest.raises(TimeoutError):
            await task
        assert not task.cancelling()
    assert (never.done(), len(deadlines.running)) == (False, 1)
    deadlines.expire_all()
    with pytest.raises(TimeoutError):
        await never
    assert not deadlines.running


async def test_a_client_that_leaves_at_its_deadline_has_left():
    deadlines = Deadlines()
    task = asyncio.create_task(wait_forever(deadlines, 3600))
    await asyncio.sleep(0)
    deadlines.expire_all()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
