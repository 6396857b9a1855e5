import asyncio

import pytest

from fairgate_sidecars.mcp.endpoint import Unavailable
from fairgate_sidecars.mcp.link import MAX_SESSIONS, Sessions


class Channel:
    ended = False

    async def shake_hands(self):
        await asyncio.sleep(0)

    def end(self):
        self.ended = True


async def itself(channel):
    return channel


async def test_the_longest_idle_session_makes_room():
    sessions = Sessions(Channel)
    first = [await sessions.run(str(team), itself) for team in range(MAX_SESSIONS)]
    assert await sessions.run("0", itself) is first[0]
    await sessions.run("new", itself)
    assert [channel for channel in first if channel.ended] == [first[1]]
    assert len(sessions) == MAX_SESSIONS


async def test_a_busy_session_is_never_ended():
    async def wait(channel):
        await go.wait()
        return channel.ended

    sessions, go = Sessions(Channel), asyncio.Event()
    busy = asyncio.gather(*(sessions.run(str(team), wait) for team in range(MAX_SESSIONS)))
    await asyncio.sleep(0)
    with pytest.raises(Unavailable):
        await sessions.run("new", itself)
    go.set()
    assert not any(await busy)
