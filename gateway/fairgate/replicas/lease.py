"""A request's place in a shared pool, as its own replica knows it."""

import asyncio
from collections.abc import Callable, Collection
from time import monotonic

from fairgate.fairshare.messages import Ask, Grant, Reclaim, Refusal, Standing
from fairgate.replicas.messages import Answer, Answering, Leave, Move, Queued


class SharedLease:
    """Answers come in through `hear`, and events go out through `tell`."""

    grant: Grant

    def __init__(self, ask: Ask, tell: Callable[[Answering | Move | Leave], None]) -> None:
        self.ask = ask
        self.answer: Grant | Refusal | Queued | None = None
        self.revoked = False
        self.on_revoke: Callable[[], None] | None = None
        self.moving: Move | None = None
        self._tell = tell
        self._since = monotonic()
        self._answering = False
        self._flowing: bool | None = None
        self._woken: asyncio.Future[None] | None = None

    def standing(self, now: float) -> Standing:
        grant = self.answer if isinstance(self.answer, Grant) else None
        return Standing(self.ask, now - self._since, grant, self._answering, self._flowing)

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
        if self._woken is not None and not self._woken.done():
            self._woken.set_result(None)

    def answering(self) -> None:
        self._answering = True
        self._tell(Answering(self.ask.id))

    def progress(self, *, flowing: bool) -> None:
        self._flowing = flowing
        self._tell(Answering(self.ask.id, flowing))

    async def move(self, tried: Collection[str]) -> None:
        if not self.revoked:
            self.moving, self._flowing = Move(self.ask.id, tuple(tried)), None
            self._tell(self.moving)
            while self.moving:
                await self.news()

    def release(self, used: float) -> None:
        self.on_revoke = None
        self._tell(Leave(self.ask.id, used))
