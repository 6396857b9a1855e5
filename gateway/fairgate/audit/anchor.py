"""Copies checkpoints, each after the entries that it covers, to an export.

The database is the queue: what the export lacks is found by asking for its newest checkpoint.
"""

import asyncio
from collections.abc import Iterator
from time import time

from fairgate.audit import rows
from fairgate.audit.checkpoints import Checkpoint, decode_checkpoint
from fairgate.audit.segments import CHECKPOINTS, Packer, checkpoint_name
from fairgate.config.schema.exports import Export
from fairgate.exports.client import Exports
from fairgate.store import Database


class AnchorMismatch(Exception):
    """The export holds a history that the database does not. Adding to it would mix the two."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the export's {name[:200]} is not a checkpoint of this database")


class Anchor:
    """Methods raise `SidecarError`, `StoreError` and `AnchorMismatch`."""

    def __init__(self, db: Database, exports: Exports, export: Export) -> None:
        self.export = export
        self.arrived: Checkpoint | None = None  # the newest one seen at the destination
        self._db = db
        self._exports = exports
        self._handed_over = 0
        self._started = time()

    async def newest(self) -> Checkpoint | None:
        found = await self._exports.newest(self.export.name, CHECKPOINTS)
        try:
            return None if found is None else decode_checkpoint(found[1])
        except ValueError:
            raise AnchorMismatch(found[0] if found else "") from None

    async def confirm(self) -> int:
        """How far the export reaches."""
        newest = await self.newest()
        if newest and newest != await rows.checkpoint_at_or_before(self._db, newest.seq):
            raise AnchorMismatch(checkpoint_name(newest.seq))
        self.arrived = newest
        return newest.seq if newest else 0

    async def catch_up(self) -> None:
        start = max(await self.confirm(), self._handed_over)
        async for checkpoint in rows.checkpoints(self._db, start + 1, 2**62):
            packer, last = Packer(), 0
            async for page in rows.entry_pages(self._db, checkpoint.previous + 1, checkpoint.seq):
                await self._put(packer.add(page))
                last = page[-1].seq
            # Otherwise another replica has exported and pruned them, and a part would clash.
            if last == checkpoint.seq:
                await self._put(packer.finish())
            name = checkpoint_name(checkpoint.seq)
            await self._exports.put(self.export.name, name, checkpoint.encode())
            self._handed_over = checkpoint.seq

    def start_over(self) -> None:
        """For when a spool may have been lost. Handing an object over twice does no harm."""
        self._handed_over = 0

    async def waiting_since(self) -> float | None:
        """When the oldest checkpoint that has not been seen to arrive began to wait."""
        found = await self._db.fetch(
            "SELECT time_ms FROM audit_checkpoints WHERE seq > $1 ORDER BY seq LIMIT 1",
            self.arrived.seq if self.arrived else 0,
        )
        return max(found[0][0] / 1000, self._started) if found else None

    async def _put(self, segments: Iterator[tuple[str, bytes]]) -> None:
        # On a thread, since compressing a full segment would hold up every request.
        for name, body in await asyncio.to_thread(list, segments):
            await self._exports.put(self.export.name, name, body)
