"""One principal's call of one route, and the checks that its handler makes.

The running parts that admin routes act on.

Listings come in pages. A page's `next` is the following page's `after`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Protocol, TypeVar

from msgspec import Meta, Struct

from fairgate.admission.leases import Admission
from fairgate.infra.config.schema import Config
from fairgate.infra.store import Database, storable
from fairgate.proxy.upstreams.roster import UpstreamControl
from fairgate.records.accounting.ledger import Ledger
from fairgate.records.budgets.keeper import BudgetKeeper
from fairgate.tenancy.access import EVERYWHERE, Permission, Principal, Reach, Scope
from fairgate.tenancy.authenticator import Authenticator
from fairgate.tenancy.identity.sessions import Sessions
from fairgate.tenancy.keys import Keys
from fairgate.wire.errors import ApiError, invalid


class Placed(Protocol):
    @property
    def scope(self) -> Scope: ...


P = TypeVar("P", bound=Placed)


@dataclass(frozen=True)
class AdminCall:
    """Checks are for the route's own permission, unless they name another."""

    principal: Principal
    needs: Permission
    # The first that has an organisation decides whose admins see the request's audit entry.
    scopes: list[Scope] = field(default_factory=list)
    bearer: str = field(default="", repr=False)  # empty for a session

    @property
    def actor(self) -> str:
        return self.principal.id

    @property
    def reach(self) -> Reach | None:
        return self.principal.reach(self.needs)

    def may(self, scope: Scope, needs: Permission | None = None) -> bool:
        return self.principal.may(needs or self.needs, scope)

    def concerns(self, scope: Scope) -> None:
        """Needed only where the scope that is required is wider than the one that changes."""
        self.scopes.append(scope)

    def require(self, scope: Scope, needs: Permission | None = None) -> None:
        self.concerns(scope)
        if not self.may(scope, needs):
            raise forbidden(needs or self.needs)

    def require_on(self, thing: P | None, otherwise: ApiError) -> P:
        """Only those who could see it anywhere are told that something does not exist."""
        self.require(EVERYWHERE if thing is None else thing.scope)
        if thing is None:
            raise otherwise
        return thing


def forbidden(needs: Permission) -> ApiError:
    message = f"You may not {needs.value} here. GET /admin/whoami shows your roles."
    return ApiError(403, "forbidden", message)


@dataclass(frozen=True)
class Backend:
    config: Callable[[], Config]  # the current one, which a reload replaces
    db: Database
    ledger: Ledger
    admission: Admission
    authenticator: Authenticator
    keys: Keys
    budgets: BudgetKeeper
    upstreams: UpstreamControl
    sessions: Sessions


MAX_PAGE = 1000

T = TypeVar("T")


class Page(Struct, frozen=True, kw_only=True):
    after: Annotated[str, Meta(max_length=1024)] | None = None
    limit: Annotated[int, Meta(ge=1, le=MAX_PAGE)] = MAX_PAGE

    @property
    def window(self) -> tuple[str | None, int]:
        """Where to start and how many to read: one more than fits, to see if a page follows."""
        if self.after and not storable(self.after):
            raise invalid("after", "'after' must be the 'next' of an earlier page.")
        return self.after, self.limit + 1

    def cut(self, found: Sequence[T], position: Callable[[T], str]) -> tuple[list[T], str | None]:
        """The page and its `next`, from what was read through `window`."""
        page = list(found[: self.limit])
        return page, position(page[-1]) if len(found) > self.limit else None

    def pick(self, things: Iterable[T], position: Callable[[T], str]) -> tuple[list[T], str | None]:
        """The page and its `next`, from all there is."""
        later = [thing for thing in things if position(thing) > (self.after or "")]
        return self.cut(sorted(later, key=position), position)
