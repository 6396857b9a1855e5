"""Sharing the workers between tenants."""

import asyncio
from collections import Counter

import pytest

from fairgate.wire.errors import ApiError
from fairgate_sidecars.guardrails.pool import MAX_WAITING, TenantQueue


class Searches:
    """They run until they are cancelled."""

    def __init__(self):
        self.queue, self.running, self.tasks = TenantQueue(cores=2), Counter(), []

    async def start(self, *tenants):
        self.tasks += [asyncio.create_task(self._search(tenant)) for tenant in tenants]
        await asyncio.sleep(0)

    async def end(self, tasks):
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _search(self, tenant):
        async with self.queue.turn(tenant):
            self.running[tenant] += 1
            try:
                await asyncio.Future()
            finally:
                self.running[tenant] -= 1


@pytest.fixture
async def searches():
    searches = Searches()
    yield searches
    await searches.end(searches.tasks)
    assert searches.queue.waiting == 0
    async with asyncio.timeout(5), searches.queue.turn("a"), searches.queue.turn("a"):
        pass  # no turn was lost


async def test_floods_leave_room_for_a_newcomer(searches):
    await searches.start(*"abcdef" * 20, "z")
    assert searches.running["z"] == 1
    assert max(searches.running.values()) == 2


async def test_a_freed_worker_goes_to_the_tenant_without_one(searches):
    await searches.start(*"abcdefghijklmnop", "b", "b", "z")
    assert (searches.running.total(), searches.running["z"]) == (16, 0)
    await searches.end(searches.tasks[:1])
    assert (searches.running["b"], searches.running["z"]) == (1, 1)


async def test_the_queue_has_a_bound(searches):
    await searches.start(*"a" * (MAX_WAITING + 2))
    with pytest.raises(ApiError, match="Too many"):
        async with searches.queue.turn("a"):
            pass
