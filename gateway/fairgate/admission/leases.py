"""The interface between a request and whoever keeps the pools' state."""

from collections.abc import Callable, Collection
from typing import Protocol

from fairgate.fairshare.messages import Ask, Grant, PoolState


class Lease(Protocol):
    """A request's right to run. All but `move` is synchronous, so cancellation cannot skip it."""

    grant: Grant
    revoked: bool  # the slot is gone, and the upstream call must be closed
    on_revoke: Callable[[], None] | None

    def answering(self) -> None:
        """The client has received content."""

    async def move(self, tried: Collection[str]) -> None:
        """After a failed attempt: `grant` then names another engine, if there is one."""

    def release(self, used: float) -> None:
        """`used` counts toward the caller's fair-share usage."""


class Admission(Protocol):
    async def acquire(self, pool: str | None, ask: Ask) -> Lease:
        """Suspends only if the request must queue. Raises `ApiError` if it is refused."""

    def cool(self, engine: str, seconds: float) -> None: ...

    def set_health(self, engine: str, healthy: bool) -> None: ...

    def pools(self) -> list[PoolState]: ...
