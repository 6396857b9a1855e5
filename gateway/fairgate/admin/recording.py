"""One audit entry for each admin request that could change something, however it ends."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fairgate.admin.calls import AdminCall
from fairgate.admin.declarations import Route
from fairgate.admin.wording import Wording
from fairgate.audit.changes import Cause
from fairgate.audit.events import Event, own_event
from fairgate.audit.log import AuditLog
from fairgate.store import Database, StoreError
from fairgate.tenancy.failures import network_of

CLIENT_LEFT = 499
# Anyone can send a request without a token. Past these counts, such requests are only counted.
STRANGERS_PER_NETWORK = 10
STRANGERS_IN_ALL = 60
STRANGERS_SECONDS = 60.0


@dataclass
class Visit:
    """What is known of a request so far."""

    route: Route
    request_id: str
    address: str
    inputs: dict[str, Any]
    call: AdminCall | None = None
    wording: Wording = field(init=False)
    cause: Cause = field(init=False)

    def __post_init__(self) -> None:
        self.wording = Wording(self.route, self.inputs)
        self.cause = Cause(partial(self.event, self.route.status))

    def place(self, status: int) -> tuple[str, str]:
        """The organisation and team concerned, or else the caller's only organisation."""
        if self.call is None:
            return "", ""
        for scope in self.call.scopes:
            if scope.org:
                return scope.org, scope.team or ""
        if status == 403 and self.call.scopes:
            return "", ""  # it must not show whether the thing is another's or does not exist
        orgs = {role.org or "" for role in self.call.principal.roles}
        return orgs.pop() if len(orgs) == 1 else "", ""

    def event(self, status: int, more: dict[str, object]) -> Event:
        org, team = self.place(status)
        roles = self.call.principal.roles if self.call else ()
        return Event(
            kind="admin",
            action=f"{self.route.method} {self.route.path}",
            actor=self.call.actor if self.call else "anonymous",
            target=self.wording.target(),
            org=org if self.wording.keeps(org) else "",
            team=team,
            request_id=self.request_id,
            address=self.address,
            status=status,
            detail={"roles": roles, "body": self.wording.body()} | more,
        )


class Recorder:
    def __init__(self, db: Database, log: AuditLog) -> None:
        self._db = db
        self._log = log
        self._strangers: Counter[str] = Counter()
        self._omitted = 0
        self._window: asyncio.TimerHandle | None = None

    async def finish(self, visit: Visit, status: int, error: str) -> None:
        """Records the request, unless its change has done so and nothing failed after that."""
        if visit.cause.recorded and (not error or status == CLIENT_LEFT):
            return
        more: dict[str, object] = {"error": error} if error else {}
        visit.wording.accept(not error)
        if visit.call is None:
            if self._has_room(visit.address):
                self._log.note(visit.event(status, more))
            return
        if status != 503:  # the store has just failed, and the caller has waited long enough
            with suppress(StoreError):
                if error:
                    await visit.wording.look_up_users(self._db)
                    await visit.wording.look_up_things(self._db, visit.place(status)[0])
                return await self._log.append(visit.event(status, more))
        self._log.note(visit.event(status, more))

    def end_window(self) -> None:
        if self._window is not None:
            self._window.cancel()
        if self._omitted:
            self._log.note(own_event("admin.refusals_omitted", {"count": self._omitted}))
        self._strangers, self._omitted, self._window = Counter(), 0, None

    def _has_room(self, address: str) -> bool:
        if self._window is None:
            self._window = asyncio.get_running_loop().call_later(STRANGERS_SECONDS, self.end_window)
        network, seen = network_of(address), self._strangers
        if seen[network] >= STRANGERS_PER_NETWORK or seen.total() >= STRANGERS_IN_ALL:
            self._omitted += 1
            return False
        seen[network] += 1
        return True
