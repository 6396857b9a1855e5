"""One principal's call of one route, and the checks that its handler makes."""

from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from fairgate.tenancy.access import EVERYWHERE, Permission, Principal, Reach, Scope
from fairgate.wire.errors import ApiError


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
