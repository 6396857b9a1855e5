"""Delivers one export's objects from its spool to its bucket, in order.

Nothing is given up because the destination fails: an operator can mend that. Only an object that
can never be written is, so that it does not hold up the rest.
"""

import asyncio
import logging
import random
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from time import time_ns

from fairgate.infra.config.schema.records import Export
from fairgate.infra.config.text import reason
from fairgate.infra.objects import Bucket, BucketError, Lock, first_version
from fairgate.wire.contracts.exporter import MAX_OBJECT_BYTES, ExportStatus, Problem, Put, Stored
from fairgate_sidecars.exporter.spool import DAMAGED, Item, Spool

FIRST_PAUSE, LONGEST_PAUSE = 0.2, 10.0
# How soon an orphaned spool is noticed, and a lock that a bucket has been given.
POLL_SECONDS = 2.0
MAX_REMEMBERED_PREFIXES = 64

log = logging.getLogger("fairgate")


class Destination:
    """An export's bucket, in which a key means what was first written under it."""

    def __init__(self, export: Export, bucket: Bucket) -> None:
        self.export = export
        self._bucket = bucket
        self._warned = False
        # For each prefix, the last key seen. Years of objects are listed once, not at each call.
        self._last_keys: dict[str, str] = {}

    async def lacks_lock(self) -> bool:
        """Whether the export names a lock that the bucket cannot give."""
        return self.export.lock_mode is not None and not await self._bucket.can_lock()

    async def write(self, key: str, body: bytes, lock: bool) -> bool:
        """Writes the object unless it is there. Returns False if the key has other bytes."""
        # A conditional write alone would not do: it succeeds over a delete marker.
        first = await first_version(self._bucket, key)
        if first is None:
            if await self._bucket.create(key, body, self._lock() if lock else None):
                return True
            if (first := await first_version(self._bucket, key)) is None:
                raise BucketError(f"{key} is taken, but not listed as an object", lasting=True)
        if first.size != len(body) or await self._bucket.read(first, len(body)) != body:
            return False
        if lock and (terms := self._lock()) and not await self._bucket.retained_until(first):
            await self._bucket.retain(first, terms)
        return True

    async def read(self, key: str) -> Stored | None:
        first = await first_version(self._bucket, key)
        return first and Stored(key, await self._bucket.read(first, MAX_OBJECT_BYTES))

    async def newest(self, prefix: str) -> Stored | None:
        """Returns the object with the greatest key under the prefix."""
        if len(self._last_keys) > MAX_REMEMBERED_PREFIXES:
            self._last_keys.clear()
        last = self._last_keys.get(prefix, "")
        found = await self._last_after(last, prefix)
        if found is None and last:  # it has gone
            self._last_keys.pop(prefix, None)
            found = await self._last_after("", prefix)
        return found

    async def _last_after(self, last: str, prefix: str) -> Stored | None:
        async with aclosing(self._bucket.versions(prefix, after=last)) as versions:
            async for version in versions:
                if not version.deleted:
                    last = self._last_keys[prefix] = version.key
        return await self.read(last) if last else None

    def _lock(self) -> Lock | None:
        mode, retention = self.export.lock_mode, self.export.retention
        if mode is None or retention is None:
            if self.export.kind == "s3" and not self._warned:
                self._warned = True
                log.warning('export "%s" has no lock_mode, so it locks nothing', self.export.name)
            return None
        # Dates travel in whole seconds, and the lock must not fall short.
        return Lock(mode, datetime.now(UTC) + timedelta(seconds=retention + 1))


class Delivery:
    """The background task that empties one spool, retrying with back-off."""

    def __init__(self, spool: Spool, destination: Destination) -> None:
        self.destination = destination
        self._spool = spool
        self._checked: Destination | None = None  # known to have the lock that it claims
        self._problem: Problem | None = None
        self._delivered = self._retries = 0
        self._wake = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    async def put(self, put: Put) -> int:
        """Spools the object durably, and returns how many are waiting."""
        export = self.destination.export
        await asyncio.to_thread(self._spool.add, put, export.queue_size, export.queue_bytes)
        self._wake.set()
        return len(self._spool)

    def status(self) -> ExportStatus:
        spool, oldest = self._spool, self._spool.oldest_ns
        lag = 0.0 if oldest is None else max(time_ns() - oldest, 0) / 1e9
        counts = (self._delivered, self._retries, spool.failed)
        return ExportStatus(len(spool), spool.size, lag, *counts, self._problem, spool.last_failure)

    async def close(self, seconds: float) -> None:
        """Stops, after delivering for at most `seconds` and only while deliveries succeed."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    while len(self._spool) and self._problem is None:  # noqa: ASYNC110
                        await asyncio.sleep(0.01)
        finally:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)
        if left := len(self._spool):
            log.warning('export "%s": %d objects stay in the spool', self._name, left)

    @property
    def _name(self) -> str:
        return self.destination.export.name

    async def _run(self) -> None:
        pause = FIRST_PAUSE
        while True:
            self._wake.clear()
            try:
                await self._deliver_all(self.destination)
            except Exception as error:  # whatever it is, the objects are still there
                self._report(_as_problem(error))
                self._checked = None
                self._retries += 1
                await asyncio.sleep(pause * random.uniform(0.75, 1))
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                pause = FIRST_PAUSE
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._wake.wait()

    async def _deliver_all(self, destination: Destination) -> None:
        await asyncio.to_thread(self._spool.adopt)
        problem = None
        if self._checked is not destination and await destination.lacks_lock():
            advice = "what must be locked waits until it has, or lock_mode is removed"
            message = f"the bucket {destination.export.bucket} has no Object Lock; {advice}"
            self._report(problem := Problem("no_lock", message))
        else:
            self._checked = destination
        while item := await asyncio.to_thread(self._spool.first, unlocked_only=bool(problem)):
            if destination is not self.destination:
                return self._wake.set()
            await self._deliver(item, destination)
            self._report(problem)
        self._report(problem)

    async def _deliver(self, item: Item, destination: Destination) -> None:
        spool = self._spool
        body = await asyncio.to_thread(spool.read, item)
        if body is None:
            await asyncio.to_thread(spool.give_up, item, DAMAGED)
        elif await destination.write(item.label.key, body, item.label.lock):
            await asyncio.to_thread(spool.remove, item)
            self._delivered += 1
        else:
            await asyncio.to_thread(spool.give_up, item, "the key already holds other bytes")

    def _report(self, problem: Problem | None) -> None:
        """Sets the current problem, and logs it if its kind has changed."""
        before, self._problem = self._problem, problem
        if problem and (before is None or before.kind != problem.kind):
            log.error('export "%s" is held up: %s', self._name, problem.message)
        elif before and not problem:
            log.info('export "%s" works again', self._name)


def _as_problem(error: Exception) -> Problem:
    if isinstance(error, BucketError):
        return Problem("refused" if error.lasting else "unavailable", str(error))
    if isinstance(error, OSError):
        return Problem("refused", f"its spool cannot be used: {reason(error)}")
    log.error("unexpected failure", exc_info=error)
    return Problem("refused", f"unexpected {type(error).__name__}")
