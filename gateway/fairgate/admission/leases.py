"""The interface between a request and whoever keeps limits, budgets and pools.

A request enters with a `Claim` and gets a `Permit`; through that it takes a `Lease` on a slot,
again if the first is revoked. Whatever gives something back is synchronous, so that cancellation
cannot skip it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from fairgate.accounting.shares import ShareUsage
from fairgate.admission.rates import Rates
from fairgate.budgets.book import Scope
from fairgate.config.schema import Config
from fairgate.fairshare.messages import Ask, Grant, PoolState, Reading


class Claim(Struct, frozen=True, gc=False):
    key: str
    rates: Rates | None
    prompt_estimate: int
    scopes: tuple[Scope, ...]  # whose budgets it falls under
    model: str
    unit: str
    # On the high side: what is held against those budgets while it runs.
    hold_tokens: int
    hold_cost: int

    def redirected(self, to: "Claim") -> "Claim":
        """What was taken is what must be given back, whatever a reload or a mask has changed."""
        return replace(to, rates=self.rates, prompt_estimate=self.prompt_estimate)


class Lease(Protocol):
    grant: Grant
    revoked: bool  # the slot is gone, and the upstream call must be closed
    on_revoke: Callable[[], None] | None

    def answering(self) -> None:
        """The client has received content."""

    def progress(self, *, flowing: bool) -> None:
        """Its stream from the engine has begun to bring tokens, has stopped, or goes on."""

    async def move(self, tried: Collection[str]) -> None:
        """After a failed attempt: `grant` then names another engine, if there is one."""

    def release(self, used: float) -> None:
        """`used` counts toward the caller's fair-share usage."""


class Permit(Protocol):
    @property
    def headers(self) -> Mapping[str, str]:
        """About its key's rate limits."""

    async def acquire(self, pool: str | None, ask: Ask) -> Lease:
        """Suspends only if the request must wait. Raises `ApiError` if it is refused."""

    def redirect(self, claim: Claim) -> None:
        """For a fallback: the same request and rates, under another model's budgets and prices."""

    def settle(self, tokens: int, cost: int) -> None:
        """Replaces the estimates and the hold by what was really used."""


class Admission(Protocol):
    async def enter(self, claim: Claim) -> Permit:
        """Raises `ApiError` if the key is over a limit."""

    def cool(self, engine: str, seconds: float) -> None: ...

    def set_health(self, engine: str, healthy: bool) -> None: ...

    def observe(self, engine: str, reading: Reading) -> bool:
        """Takes in an engine's reading. Returns whether a borrower was cancelled for it."""

    def load_on(self, engine: str) -> tuple[int, int]:
        """An engine's sequences and how many are borrowed, if this process schedules its pool."""

    def pools(self) -> list[PoolState]: ...


class Configurable(Admission, Protocol):
    """What the server needs of it, beyond what requests do."""

    def restore(self, past: Iterable[ShareUsage]) -> None: ...

    def configure(self, config: Config, down: set[str], drained: set[str]) -> None: ...
