"""The interface between a request and whoever keeps the pools' state."""

from collections.abc import Callable
from typing import Protocol

from fairgate.fairshare.messages import Ask, Grant, PoolState


class Lease:
    __slots__ = ("_give_back", "grant", "on_revoke")

    def __init__(self, grant: Grant, give_back: Callable[[str, float], None] | None) -> None:
        self.grant = grant
        self.on_revoke: Callable[[], None] | None = None
        self._give_back = give_back

    def release(self, used: float) -> None:
        """Synchronous, so that cancellation cannot skip it, and harmless when repeated."""
        give_back, self._give_back, self.on_revoke = self._give_back, None, None
        if give_back is not None:
            give_back(self.grant.id, used)


class Admission(Protocol):
    async def acquire(self, pool: str | None, ask: Ask) -> Lease: ...

    def pools(self) -> list[PoolState]: ...
