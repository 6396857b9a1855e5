"""An export's bucket, where a key means what was first written under it."""

import logging
from contextlib import aclosing
from datetime import UTC, datetime, timedelta

from fairgate.config.schema.exports import Export
from fairgate.contracts.exporter import MAX_OBJECT_BYTES, Stored
from fairgate.objects import Bucket, BucketError, Lock, first_version

MAX_MARKS = 64

log = logging.getLogger("fairgate")


class Destination:
    def __init__(self, export: Export, bucket: Bucket) -> None:
        self.export = export
        self._bucket = bucket
        self._warned = False
        # For each prefix, the last key seen. Years of objects are listed once, not at each call.
        self._marks: dict[str, str] = {}

    async def lacks_lock(self) -> bool:
        """Whether the export names a lock that the bucket cannot give."""
        return self.export.lock_mode is not None and not await self._bucket.can_lock()

    async def write(self, key: str, body: bytes, lock: bool) -> bool:
        """Makes no second version. False if the key has other bytes."""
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
        if len(self._marks) > MAX_MARKS:
            self._marks.clear()
        mark = self._marks.get(prefix, "")
        found = await self._last_after(mark, prefix)
        if found is None and mark:  # it has gone
            self._marks.pop(prefix, None)
            found = await self._last_after("", prefix)
        return found

    async def _last_after(self, last: str, prefix: str) -> Stored | None:
        async with aclosing(self._bucket.versions(prefix, after=last)) as versions:
            async for version in versions:
                if not version.deleted:
                    last = self._marks[prefix] = version.key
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
