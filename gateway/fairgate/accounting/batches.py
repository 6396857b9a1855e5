"""Puts journal lines into the store, each record once however often it is offered."""

from collections.abc import Sequence

from msgspec.structs import astuple

from fairgate.accounting.record import Record, decode, encode
from fairgate.accounting.shares import add_share_usage
from fairgate.store import Database, DataRejected, Table

_TYPES = {
    "bigint": "time_ms cost",
    "integer": "prompt_tokens completion_tokens cached_tokens cache_write_tokens"
    " latency_ms priority status",
    "float8": "share_usage",
    "boolean": "borrowed stream estimated",
}
_TYPE_OF = {column: kind for kind, columns in _TYPES.items() for column in columns.split()}
_TABLE = Table("usage_records", {f: _TYPE_OF.get(f, "text") for f in Record.__struct_fields__})


class _PartlyKnown(Exception):
    """Some of a batch is in the store already, and the row count does not say which part."""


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
        except (_PartlyKnown, DataRejected):
            if len(records) == 1:
                return [records[0]]
            middle = len(records) // 2
            first = await self._write_or_halve(records[:middle])
            return first + await self._write_or_halve(records[middle:])
        return []

    async def _insert(self, records: Sequence[Record]) -> None:
        rows = list(map(astuple, records))
        async with self._db.transaction() as session:
            new = await session.insert(_TABLE, rows, "ON CONFLICT DO NOTHING")
            if new == len(rows):
                await add_share_usage(session, records, self._half_life)
            elif new:
                raise _PartlyKnown
        self.written += new
