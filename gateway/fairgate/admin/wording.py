"""A request's path, query and body in a form that may be kept for ever.

A user's name becomes their id. That is the path part `user`, and the fields that a struct lists
in `personal`. A refused request has passed no check, so any of its texts may be a misplaced name
or secret: only those are kept that name something in the store.
"""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, get_args
from urllib.parse import urlencode

from msgspec import Struct, structs

from fairgate.admin.declarations import Route
from fairgate.audit.events import WITHHELD
from fairgate.store import Database, storable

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
    for field in structs.fields(struct):
        value = getattr(struct, field.name)
        # Not `!=`, which raises for a signalling NaN.
        if type(value) is not type(field.default) or value != field.default:
            is_choice = isinstance(value, str) and value in _choices(field.type)
            yield field.encode_name, value, field.name in getattr(struct, "personal", ()), is_choice


def _choices(annotation: object) -> Iterator[object]:
    for argument in get_args(annotation):
        yield argument
        yield from _choices(argument)
