"""Entries and checkpoints from the store, a page at a time."""

from collections.abc import AsyncIterator, Sequence

import msgspec

from fairgate.audit.appending import ENTRIES
from fairgate.audit.chain import Entry
from fairgate.audit.checkpoints import Checkpoint
from fairgate.store import Database, Session
from fairgate.store.database import Row

PAGE = 500
BEFORE_ALL = -(2**63)

CHECKPOINT_COLUMNS = ", ".join(Checkpoint.__struct_fields__)
_CHECKPOINTS = f"SELECT {CHECKPOINT_COLUMNS} FROM audit_checkpoints"
_ENTRIES = f"SELECT {', '.join(ENTRIES.columns)} FROM audit_entries"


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
