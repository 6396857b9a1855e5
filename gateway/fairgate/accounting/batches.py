"""Puts journal lines into the store, each record once however often it is offered."""

import logging
from collections.abc import Sequence
from operator import attrgetter

from fairgate.accounting.days import date_of
from fairgate.accounting.record import Record, decode, encode
from fairgate.accounting.retention import horizon_ms
from fairgate.accounting.rollups import add_to_rollups
from fairgate.accounting.shares import add_share_usage
from fairgate.store import Database, DataRejected, Table
from fairgate.store.database import Row

_TYPES = {
    "bigint": "time_ms cost",
    "integer": "prompt_tokens completion_tokens cached_tokens cache_write_tokens"
    " latency_ms priority status",
    "float8": "share_usage",
    "boolean": "borrowed stream estimated",
}
_TYPE_OF = {column: kind for kind, columns in _TYPES.items() for column in columns.split()}
_PLAIN = [field for field in Record.__struct_fields__ if field != "tags"]
_TABLE = Table("usage_records", {field: _TYPE_OF.get(field, "text") for field in [*_PLAIN, "tags"]})
_plain_fields = attrgetter(*_PLAIN)

log = logging.getLogger(__name__)


class _PartlyKnown(Exception):
    """Some of a batch is in the store already, and the row count does not say which part."""


class _TooOld(Exception):
    """Some of a batch is from a pruned day, so nothing says whether it has been counted."""

    def __init__(self, horizon: int) -> None:
        self.horizon = horizon


class BatchWriter:
    def __init__(self, db: Database, *, batch_size: int, half_life: float) -> None:
        self.written = 0
        self._db = db
        self._batch_size = batch_size
        self._half_life = half_life

    async def write(self, data: bytes) -> list[bytes]:
        """On return each line is durably stored, or is among the returned ones, which never can be.

        After a `StoreError`, offer the same data again.
        """
        lines = data.split(b"\n")
        refused: list[bytes] = []
        for start in range(0, len(lines), self._batch_size):
            records, unreadable = decode(lines[start : start + self._batch_size])
            refused += unreadable
            if records:
                refused += encode(await self._write_or_halve(records)).splitlines()
        return refused

    async def _write_or_halve(self, records: Sequence[Record]) -> list[Record]:
        """Halving isolates rare duplicates and rejects at no cost to the usual batch."""
        try:
            await self._insert(records)
        except _TooOld as error:
            return await self._write_since(error.horizon, records)
        except (_PartlyKnown, DataRejected):
            if len(records) == 1:
                return [records[0]]
            middle = len(records) // 2
            first = await self._write_or_halve(records[:middle])
            return first + await self._write_or_halve(records[middle:])
        return []

    async def _write_since(self, horizon: int, records: Sequence[Record]) -> list[Record]:
        late = [record for record in records if record.time_ms < horizon]
        rest = [record for record in records if record.time_ms >= horizon]
        log.error(
            "%d usage records are from before %s, where usage_retention has deleted records;"
            " they may have been counted already, and are not stored",
            len(late),
            date_of(horizon),
        )
        return late + (await self._write_or_halve(rest) if rest else [])

    async def _insert(self, records: Sequence[Record]) -> None:
        rows = list(map(_row, records))
        oldest = min([record.time_ms for record in records])
        async with self._db.transaction() as session:
            new = await session.insert(_TABLE, rows, "ON CONFLICT DO NOTHING")
            # After the insert: if that met a gap left by pruning, this sees the pruner's horizon.
            if new and oldest < (horizon := await horizon_ms(session)):
                raise _TooOld(horizon)
            if new == len(rows):
                await add_to_rollups(session, records)
                await add_share_usage(session, records, self._half_life)
            elif new:
                raise _PartlyKnown
        self.written += new


def _row(record: Record) -> Row:
    return *_plain_fields(record), ",".join(sorted(set(record.tags))) if record.tags else ""
