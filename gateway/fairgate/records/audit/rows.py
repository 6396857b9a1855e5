"""Reads audit entries and checkpoints: in pages for verification, and filtered for people."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct, structs

from fairgate.infra.store import Database, Session, storable
from fairgate.infra.store.database import Row
from fairgate.records.audit.appending import ENTRIES
from fairgate.records.audit.formats import Checkpoint, Entry
from fairgate.wire.admin.reports import AuditQuery

PAGE = 500
BEFORE_ALL = -(2**63)

CHECKPOINT_COLUMNS = ", ".join(Checkpoint.__struct_fields__)
_CHECKPOINTS = f"SELECT {CHECKPOINT_COLUMNS} FROM audit_checkpoints"
_ENTRIES = f"SELECT {', '.join(ENTRIES.columns)} FROM audit_entries"


_DETAIL = msgspec.json.Decoder(float_hook=Decimal)
_TARGET = """(STRPOS(e.target, ?) > 0 OR STRPOS(e.detail, '"subject":"' || ? || '"') > 0)"""
_EQUAL = ("kind", "org", "team", "request_id", "status")


class MalformedCheckpoint(Exception):
    def __init__(self, seq: int) -> None:
        super().__init__(f"checkpoint {seq} in the database is malformed")
        self.seq = seq


async def extent(db: Database) -> tuple[int, int] | None:
    """The first and the last entry's seq."""
    query = "SELECT (SELECT MIN(seq) FROM audit_entries), (SELECT MAX(seq) FROM audit_entries)"
    ((first, last),) = await db.fetch(query)
    return None if first is None else (first, last)


async def entry_pages(db: Database, first: int, last: int) -> AsyncIterator[list[Entry]]:
    """Yields the entries in order. Rows are read by position, since there are millions."""
    async for rows in _pages(db, _ENTRIES, first, last):
        yield [Entry(*row) for row in rows]


async def checkpoints(db: Database, first: int, last: int) -> AsyncIterator[Checkpoint]:
    async for rows in _pages(db, _CHECKPOINTS, first, last):
        for row in rows:
            yield _checkpoint(row)


async def checkpoint_at_or_before(
    source: Database | Session, seq: int = 2**62
) -> Checkpoint | None:
    rows = await source.fetch(f"{_CHECKPOINTS} WHERE seq <= $1 ORDER BY seq DESC LIMIT 1", seq)
    return _checkpoint(rows[0]) if rows else None


async def checkpoint_after(db: Database, seq: int) -> Checkpoint | None:
    rows = await db.fetch(f"{_CHECKPOINTS} WHERE seq > $1 ORDER BY seq LIMIT 1", seq)
    return _checkpoint(rows[0]) if rows else None


async def _pages(db: Database, select: str, first: int, last: int) -> AsyncIterator[Sequence[Row]]:
    query = f"{select} WHERE seq >= $1 AND seq <= $2 ORDER BY seq LIMIT {PAGE}"
    while first <= last and (rows := await db.scan(query, first, last)):
        yield rows
        first = rows[-1][0] + 1


def _checkpoint(row: Row) -> Checkpoint:
    try:
        return msgspec.convert(
            dict(zip(Checkpoint.__struct_fields__, row, strict=True)), Checkpoint
        )
    except msgspec.ValidationError:
        raise MalformedCheckpoint(row[0]) from None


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
    db: Database, wanted: AuditQuery, orgs: Collection[str] | None, user_id: str | None = None
) -> list[Listed]:
    """Lists the matching entries, with the addresses that have not been erased.

    Only the entries of `orgs`, unless that is None. `user_id` is who `wanted.actor` names.
    """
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
    fields = structs.asdict(structs.replace(e, detail=detail))
    del fields["time_ms"], fields["address_id"]
    return Listed(**fields, time=time, actor_name=None, address=address)
