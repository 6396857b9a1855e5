"""Moves segments into the store. Ordinary running and recovery both take this path."""

import logging
import secrets
from contextlib import suppress
from pathlib import Path

from fairgate.accounting import journal
from fairgate.accounting.batches import BatchWriter
from fairgate.accounting.disk import Disk

log = logging.getLogger(__name__)


class Replayer:
    def __init__(self, writer: BatchWriter, disk: Disk, folder: Path | None) -> None:
        self.failed = 0
        self.vanished = 0
        self._writer = writer
        self._disk = disk
        self._folder = folder

    async def lines(self, data: bytes) -> None:
        """On return the data is needed no more: each line is stored or kept aside."""
        if refused := await self._writer.write(data):
            await self._keep_aside(refused)

    async def own(self, own: journal.Journal) -> None:
        """Replay and delete what this process has journalled so far."""
        # The backlog first, or each attempt during an outage would cut another tiny segment.
        await self._sealed(own)
        await self._disk.run(own.seal)
        if error := await self._sealed(own):
            raise error

    async def orphans(self) -> bool:
        """Replay and delete the journals of dead processes. False if a file could not be read."""
        if self._folder is None:
            return True
        complete = True
        for owner in await self._disk.run(journal.owners, self._folder):
            try:
                complete &= await self._orphan(self._folder, owner)
            except OSError as error:
                log.error("cannot replay the journal %s: %s", owner, error)
                complete = False
        return complete

    async def copy_live(self) -> None:
        """Store what running processes have journalled, leaving their files to them."""
        if self._folder is None:
            return
        for owner in await self._disk.run(journal.owners, self._folder):
            for path in await self._disk.run(journal.segments_of, self._folder, owner):
                # A segment that has gone was stored, and bad lines are for its owner to report.
                with suppress(FileNotFoundError):
                    await self._writer.write(await self._disk.run(path.read_bytes))

    async def _segment(self, path: Path) -> None:
        await self.lines(await self._disk.run(path.read_bytes))

    async def _sealed(self, own: journal.Journal) -> OSError | None:
        """Goes on past a segment that cannot be read, and returns that error."""
        failure = None
        for path in await self._disk.run(own.sealed):
            try:
                await self._segment(path)
            except FileNotFoundError:
                log.error("%s was deleted before its records were stored", path)
                self.vanished += await self._disk.run(own.remove, path)
            except OSError as error:
                failure = error
            else:
                await self._disk.run(own.remove, path)
        return failure

    async def _orphan(self, folder: Path, owner: str) -> bool:
        claim = await self._disk.run(journal.Claim.take, folder, owner)
        if claim is None:
            return True
        try:
            segments = await self._disk.run(journal.segments_of, folder, owner)
            done = [await self._orphaned_segment(path) for path in segments]
            await self._disk.run(claim.release)
        finally:
            claim.abandon()
        if any(done):
            log.info("replayed %d segments of the orphaned journal %s", sum(done), owner)
        return all(done)

    async def _orphaned_segment(self, path: Path) -> bool:
        try:
            await self._segment(path)
            await self._disk.run(path.unlink)
        except OSError as error:
            log.error("cannot replay %s: %s", path, error)
            return False
        return True

    async def _keep_aside(self, lines: list[bytes]) -> None:
        self.failed += len(lines)
        reason = "there is no journal"
        if self._folder is not None:
            path = self._folder / f"{secrets.token_hex(8)}.rejected"
            try:
                await self._disk.run(journal.keep_aside, path, lines)
            except OSError as error:
                reason = str(error)
            else:
                log.error("%d usage records cannot be stored; see %s", len(lines), path)
                return
        log.error(
            "%d usage records cannot be stored or kept aside (%s); the first is %r",
            len(lines),
            reason,
            lines[0][:1000],
        )
