"""Copies checkpoints, each after the entries that it covers, to an export.

The database is the queue: what the export lacks is found by asking for its newest checkpoint.
An object is handed over only once the one before has been read back from the destination. So
whatever happens to a spool, the export has no gap, and pruning can rely on its newest checkpoint.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from time import time

from fairgate.infra.config.schema.records import Export
from fairgate.infra.store import Database
from fairgate.records.audit import rows
from fairgate.records.audit.formats import (
    CHECKPOINTS,
    Checkpoint,
    Packer,
    Segment,
    checkpoint_name,
    decode_checkpoint,
    unpack,
)
from fairgate.records.exports.client import Exports

# Between checks that an object has arrived. After the last, it is sent again.
POLL_PAUSES = (0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.4)


class AnchorMismatch(Exception):
    """The export holds a history that the database does not. Adding to it would mix the two."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the export's {name[:200]} is not from this database")


class Anchor:
    """The audit log's copy in one export.

    Methods raise `SidecarError`, `StoreError` and `AnchorMismatch`.
    """

    def __init__(self, db: Database, exports: Exports, export: Export) -> None:
        self.export = export
        self.arrived: Checkpoint | None = None  # the newest one seen at the destination
        self._db = db
        self._exports = exports
        self._through = 0  # the last entry that has arrived ahead of its checkpoint
        self._started = time()

    async def newest(self) -> Checkpoint | None:
        found = await self._exports.newest(self.export.name, CHECKPOINTS)
        try:
            return None if found is None else decode_checkpoint(found[1])
        except ValueError:
            raise AnchorMismatch(found[0] if found else "") from None

    async def confirm(self) -> int:
        """Checks the export's newest checkpoint against the database, and returns its seq."""
        newest = await self.newest()
        if newest and newest != await rows.checkpoint_at_or_before(self._db, newest.seq):
            raise AnchorMismatch(checkpoint_name(newest.seq))
        self.arrived = newest
        return newest.seq if newest else 0

    async def advance(self) -> bool:
        """Exports the next checkpoint. False if there is none, or if it is still on its way."""
        checkpoint = await rows.checkpoint_after(self._db, await self.confirm())
        if checkpoint is None:
            return False
        first, packer, last = checkpoint.previous + 1, Packer(), 0
        if first <= self._through <= checkpoint.seq:
            first = self._through + 1
        async for page in rows.entry_pages(self._db, first, checkpoint.seq):
            if not await self._deliver_segments(packer.add(page)):
                return False
            last = page[-1].seq
        # Otherwise another replica has exported and pruned them, and a part would clash.
        if last == checkpoint.seq and not await self._deliver_segments(packer.finish()):
            return False
        if not await self._deliver(checkpoint_name(checkpoint.seq), checkpoint.encode()):
            return False
        self.arrived, self._through = checkpoint, 0
        return True

    async def waiting_since(self) -> float | None:
        """When the oldest checkpoint that has not been seen to arrive began to wait."""
        found = await self._db.fetch(
            "SELECT time_ms FROM audit_checkpoints WHERE seq > $1 ORDER BY seq LIMIT 1",
            self.arrived.seq if self.arrived else 0,
        )
        return max(found[0][0] / 1000, self._started) if found else None

    async def _deliver_segments(self, segments: Iterable[Segment]) -> bool:
        # On a thread, since compressing a full segment would hold up every request.
        for name, body, last in await asyncio.to_thread(list, segments):
            if not await self._deliver(name, body):
                return False
            self._through = last
        return True

    async def _deliver(self, name: str, body: bytes) -> bool:
        """Sends an object, and returns whether it could be read back in time."""
        found = await self._exports.read(self.export.name, name)
        if found in (None, body):  # one that is there already may still lack its lock
            await self._exports.put(self.export.name, name, body)
        for pause in POLL_PAUSES:
            if found is None:
                await asyncio.sleep(pause)
                found = await self._exports.read(self.export.name, name)
        if found is None:
            return False
        if found != body and not await asyncio.to_thread(_same_entries, found, body):
            raise AnchorMismatch(name)
        return True


def _same_entries(one: bytes, other: bytes) -> bool:
    """Compares two segments unpacked, since a replica with another zlib packs differently."""
    with suppress(ValueError):
        return unpack(one) == unpack(other)
    return False
