"""Entries for people to read, with the addresses that have not been erased."""

from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from fairgate.audit.appending import ENTRIES
from fairgate.audit.chain import Entry
from fairgate.audit.events import Kind
from fairgate.store import Database, storable

Text = Annotated[str, Meta(max_length=1024)]
Moment = Annotated[datetime, Meta(tz=True)]

_DETAIL = msgspec.json.Decoder(float_hook=Decimal)
_TARGET = """(STRPOS(e.target, ?) > 0 OR STRPOS(e.detail, '"subject":"' || ? || '"') > 0)"""
_EQUAL = ("kind", "org", "team", "request_id", "status")


class Filter(Struct, frozen=True, kw_only=True):
    from_: Annotated[int, Meta(ge=0, le=2**62)] | None = field(name="from", default=None)
    limit: Annotated[int, Meta(ge=1, le=200)] = 50
    order: Literal["asc", "desc"] = "asc"
    kind: Kind | None = None
    action: Text | None = None  # or change
    actor: Text | None = None  # an id, or a user's name
    target: Text | None = None  # a part of it, or the id of what a request changed
    org: Text | None = None
    team: Text | None = None
    request_id: Text | None = None
    status: Annotated[int, Meta(ge=0, le=599)] | None = None
    since: Moment | None = None
    until: Moment | None = None


class Listed(Struct):
    """`actor_name` and `address` are not part of the chain, and are null once erased."""

    seq: int
    time: datetime
    kind: str
    action: str
    change: str
    actor: str
    actor_name: str | None
    target: str
    org: str
    team: str
    request_id: str
    address: str | None
    status: int
    detail: Any
    hash: str


async def list_entries(
    db: Database, wanted: Filter, orgs: Collection[str] | None, user_id: str | None = None
) -> list[Listed]:
    """Only the entries of `orgs`, unless that is None. `user_id` is who `wanted.actor` names."""
    descending = wanted.order == "desc"
    conditions = {f"e.{name} = ?": getattr(wanted, name) for name in _EQUAL} | {
        "e.seq <= ?" if descending else "e.seq >= ?": wanted.from_,
        "(e.action = ? OR e.change = ?)": wanted.action,
        "e.actor = ?": user_id or wanted.actor,
        _TARGET: wanted.target,
        "e.time_ms >= ?": wanted.since and int(wanted.since.timestamp() * 1000),
        "e.time_ms < ?": wanted.until and int(wanted.until.timestamp() * 1000),
        "e.org = ANY(?)": None if orgs is None else list(orgs),
    }
    given = {sql: value for sql, value in conditions.items() if value is not None}
    if not all(storable(value) for value in given.values() if isinstance(value, str)):
        return []
    where = " AND ".join(sql.replace("?", f"${n}") for n, sql in enumerate(given, 1))
    rows = await db.scan(
        f"SELECT a.address, {', '.join(f'e.{name}' for name in ENTRIES.columns)}"
        " FROM audit_entries e"
        f" LEFT JOIN audit_addresses a ON a.id = e.address_id WHERE {where or 'TRUE'}"
        f" ORDER BY e.seq {'DESC' if descending else 'ASC'} LIMIT {wanted.limit}",
        *given.values(),
    )
    return [_listed(Entry(*row[1:]), row[0]) for row in rows]


def _listed(e: Entry, address: str | None) -> Listed:
    # A damaged entry must not hide the page that it is on.
    detail, time = e.detail, datetime.fromtimestamp(0, UTC)
    with suppress(ValueError, RecursionError):
        detail = _DETAIL.decode(e.detail)
    with suppress(ValueError, TypeError, OverflowError, OSError):
        time = datetime.fromtimestamp(e.time_ms / 1000, UTC)
    what = (e.kind, e.action, e.change, e.actor, None, e.target, e.org, e.team, e.request_id)
    return Listed(e.seq, time, *what, address, e.status, detail, e.hash)
