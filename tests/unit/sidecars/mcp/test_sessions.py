import asyncio

import pytest

from fairgate_sidecars.mcp.servers import MAX_SESSIONS, SessionPool
from fairgate_sidecars.mcp.transport import Unavailable


class RpcClient:
    ended = False

    async def initialize(self):
        await asyncio.sleep(0)

    def end(self):
        self.ended = True


async def itself(client):
    return client


async def test_the_longest_idle_session_makes_room():
    sessions = SessionPool(RpcClient)
    first = [await sessions.run(str(team), itself) for team in range(MAX_SESSIONS)]
    assert await sessions.run("0", itself) is first[0]
    await sessions.run("new", itself)
    assert [client for client in first if client.ended] == [first[1]]
    assert len(sessions) == MAX_SESSIONS


async def test_a_busy_session_is_never_ended():
    async def wait(client):
        await go.wait()
        return client.ended

    sessions, go = SessionPool(RpcClient), asyncio.Event()
    busy = asyncio.gather(*(sessions.run(str(team), wait) for team in range(MAX_SESSIONS)))
    await asyncio.sleep(0)
    with pytest.raises(Unavailable):
        await sessions.run("new", itself)
    go.set()
    assert not any(await busy)
