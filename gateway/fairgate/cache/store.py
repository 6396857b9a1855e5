"""Both tiers as one: the process's own, then Valkey."""

from time import time

from fairgate.cache.lru import Counts, Entry, Lru
from fairgate.cache.remote import Remote
from fairgate.config.schema.cache import Cache


class Store:
    def __init__(self, settings: Cache, counts: Counts, remote: Remote | None) -> None:
        self.settings = settings
        self.counts = counts
        self.local = Lru(settings, counts)
        self._remote = remote if settings.shared else None

    async def get(self, key: bytes) -> Entry | None:
        """Suspends only for Valkey."""
        if (entry := self.local.get(key, time())) or self._remote is None:
            return entry
        entry = await self._remote.get(key, self.settings.shared_wait)
        now = time()
        if meanwhile := self.local.get(key, now):
            return meanwhile
        if entry is None or not self.local.is_fresh(entry, now):
            return None
        self.counts.remote_hits += 1
        self.local.put(key, entry, now)
        return entry

    def put(self, key: bytes, entry: Entry) -> None:
        if self.local.put(key, entry, time()) and self._remote is not None:
            self._remote.put(key, entry, self.settings)
