"""One audit entry for each admin request that could change something, however it ends.

A request's path, query and body in a form that may be kept for ever.

A user's name becomes their id. That is the path part `user`, and the fields that a struct lists
in `personal`. A refused request has passed no check, so any of its texts may be a misplaced name
or secret: only those are kept that name something in the store.
"""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, get_args
from urllib.parse import urlencode

from msgspec import Struct, structs

from fairgate.admin.calls import AdminCall
from fairgate.admin.declarations import Route
from fairgate.infra.store import Database, StoreError, storable
from fairgate.records.audit.changes import Cause
from fairgate.records.audit.events import WITHHELD, Event, own_event
from fairgate.records.audit.log import AuditLog
from fairgate.tenancy.authenticator import network_of

_USERS = "SELECT name, id FROM users WHERE name = ANY($1)"
_IN_TEAM = "x JOIN teams t ON t.name = x.team"
_THINGS = " UNION ".join(
    f"SELECT {name}, {org} FROM {table} WHERE {name} = ANY($1)"
    for table, name, org in (
        ("orgs", "name", "name"),
        ("teams", "name", "org"),
        (f"projects {_IN_TEAM}", "x.name", "t.org"),
        (f"projects {_IN_TEAM}", "x.team || '/' || x.name", "t.org"),
        (f"api_keys {_IN_TEAM}", "x.id", "t.org"),
        ("admin_tokens", "id", "''"),
    )
)


class Wording:
    """Whatever has not been looked up is withheld."""

    def __init__(self, route: Route, inputs: Mapping[str, Any]) -> None:
        self._route = route
        self._inputs = inputs
        self._user_ids: dict[str, str] = {}
        self._known: set[str] | None = set()

    async def look_up_users(self, db: Database) -> None:
        names = [text for text, personal in self._texts() if personal]
        self._user_ids = {row[0]: row[1] for row in await db.fetch(_USERS, names)} if names else {}

    async def look_up_things(self, db: Database, org: str) -> None:
        """Only those of `org`, or its admins could probe for the names of other organisations."""
        texts = [text for text, personal in self._texts() if not personal]
        rows = await db.fetch(_THINGS, [*texts, *filter(storable, [org])])
        self._known = {name for name, owner in rows if not org or owner in (org, "")}

    def accept(self, accepted: bool) -> None:
        self._known = None if accepted else set()

    def keeps(self, text: str) -> bool:
        return self._known is None or text in self._known

    def target(self) -> str:
        parts = {
            name: self._value(self._inputs[name], name == "user") for name in self._route.parts
        }
        query = urlencode(self._fields("query") or {}, safe="[]/")
        return self._route.path.format(**parts) + (f"?{query}" if query else "")

    def body(self) -> dict[str, object] | None:
        """Without the fields that have their default. None if it was not read or not understood."""
        return self._fields("body")

    def _fields(self, part: str) -> dict[str, object] | None:
        if part not in self._inputs:
            return None
        return {
            name: value if is_choice else self._value(value, personal)
            for name, value, personal, is_choice in _given(self._inputs[part])
        }

    def _value(self, value: object, personal: bool) -> object:
        if isinstance(value, tuple | list):
            return [self._value(item, personal) for item in value]
        if isinstance(value, str):
            if personal:
                return self._user_ids.get(value, WITHHELD)
            return value if self.keeps(value) else WITHHELD
        if isinstance(value, Decimal) and not value.is_finite():
            return WITHHELD
        return WITHHELD if isinstance(value, dict | Struct) else value

    def _texts(self) -> Iterator[tuple[str, bool]]:
        values = [(self._inputs[name], name == "user") for name in self._route.parts]
        for part in self._inputs.keys() & {"query", "body"}:
            values += ((value, personal) for _, value, personal, _ in _given(self._inputs[part]))
        return ((text, mark) for text, mark in values if isinstance(text, str) and storable(text))


def _given(struct: Struct) -> Iterator[tuple[str, object, bool, bool]]:
    """Each field's name and value, whether it is personal, and whether it is a fixed choice."""
    for each in structs.fields(struct):
        value = getattr(struct, each.name)
        # Not `!=`, which raises for a signalling NaN.
        if type(value) is not type(each.default) or value != each.default:
            is_choice = isinstance(value, str) and value in _choices(each.type)
            yield each.encode_name, value, each.name in getattr(struct, "personal", ()), is_choice


def _choices(annotation: object) -> Iterator[object]:
    for argument in get_args(annotation):
        yield argument
        yield from _choices(argument)


CLIENT_LEFT = 499
# Anyone can send a request without a token. Past these counts, such requests are only counted.
STRANGERS_PER_NETWORK = 10
STRANGERS_IN_ALL = 60
STRANGERS_SECONDS = 60.0


@dataclass
class AuditedRequest:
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

    async def finish(self, visit: AuditedRequest, status: int, error: str) -> None:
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
