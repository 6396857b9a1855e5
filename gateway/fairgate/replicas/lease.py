"""A request's place in a shared pool, as its own replica knows it."""

import asyncio
from collections.abc import Callable, Collection
from time import monotonic
from typing import TYPE_CHECKING

from fairgate.fairshare.messages import Ask, Grant, Reclaim, Refusal, Standing
from fairgate.replicas.messages import Answer, Answering, Leave, Move, Queued

if TYPE_CHECKING:
    from fairgate.replicas.pool import SharedPool


class SharedLease:
    grant: Grant

    def __init__(self, pool: "SharedPool", ask: Ask) -> None:
        self.ask = ask
        self.answer: Grant | Refusal | Queued | None = None
        self.revoked = False
        self.on_revoke: Callable[[], None] | None = None
        self.moving: Move | None = None
        self._pool = pool
        self._since = monotonic()
        self._answering = False
        self._woken: asyncio.Future[None] | None = None

    def standing(self, now: float) -> Standing:
        grant = self.answer if isinstance(self.answer, Grant) else None
        return Standing(self.ask, now - self._since, grant, self._answering)

    async def news(self) -> None:
        self._woken = asyncio.get_running_loop().create_future()
        await self._woken

    def hear(self, answer: Answer) -> None:
        self.moving = None
        if isinstance(answer, Reclaim):
            self.revoked = True
            if self.on_revoke is not None:
                self.on_revoke()
        else:
            self.answer = answer
            if isinstance(answer, Grant):
                self.grant = answer
            elif isinstance(answer, Refusal):
                del self._pool.leases[answer.id]
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def answering(self) -> None:
        self._answering = True
        if self._pool.view.policy.cancel_after is not None:  # nothing else asks
            self._pool.send(Answering(self.ask.id))

    async def move(self, tried: Collection[str]) -> None:
        if not self.revoked:
            self.moving = Move(self.ask.id, tuple(tried))
            self._pool.send(self.moving)
            while self.moving:
                await self.news()

    def release(self, used: float) -> None:
        pool, ask, self.on_revoke = self._pool, self.ask, None
        if pool.leases.pop(ask.id, None):
            if used:
                pool.usage.add((ask.org, ask.team, ask.key), used, monotonic())
            pool.send(Leave(ask.id, used))
