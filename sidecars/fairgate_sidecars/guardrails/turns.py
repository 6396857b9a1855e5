"""Whose search runs next.

Searches cannot be paused, so fairness is in the admission: half of the workers are only for
tenants that have none, and the system shares the cores between those that run.
"""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fairgate.wire.errors import ApiError

MAX_WAITING = 4096  # for each tenant


class Turns:
    def __init__(self, cores: int) -> None:
        self._each = max(2, cores)
        self._limit = max(16, 2 * cores)
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        queue = self._waiting.setdefault(tenant, deque())
        if len(queue) >= MAX_WAITING:
            raise ApiError(503, "overloaded", "Too many of this tenant's checks are waiting.")
        ticket = asyncio.get_running_loop().create_future()
        queue.append(ticket)
        self._admit()
        try:
            await ticket
            yield
        finally:
            if not ticket.cancelled():
                self._running -= Counter((tenant,))
            elif ticket in queue:
                queue.remove(ticket)
                if not queue:
                    del self._waiting[tenant]
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            # Of equals, the first: a tenant that was served goes to the back.
            tenant = min(self._waiting, key=self._running.__getitem__)
            has, busy = self._running[tenant], self._running.total()
            if has >= self._each or busy >= (self._limit // 2 if has else self._limit):
                return
            queue = self._waiting.pop(tenant)
            if not (ticket := queue.popleft()).cancelled():
                self._running[tenant] += 1
                ticket.set_result(None)
            if queue:
                self._waiting[tenant] = queue
