"""The answers that one process keeps. Time is an argument."""

from collections import OrderedDict
from dataclasses import dataclass

from msgspec import Struct

from fairgate.config.schema.cache import Cache


class Entry(Struct, frozen=True, gc=False):
    """It is also what Valkey holds, so a change of its meaning needs a new `keys.VERSION`."""

    body: bytes  # the whole answer, as the guardrails left it
    made_at: float  # Unix time, so that all copies expire together
    provider: str  # the kind of upstream
    flagged: bool  # by a guardrail


@dataclass(slots=True)
class Counts:
    """They outlast reloads."""

    hits: int = 0
    misses: int = 0
    evictions: int = 0
    expired: int = 0
    remote_hits: int = 0
    remote_errors: int = 0
    coalesced: int = 0
    flights: int = 0


class Lru:
    def __init__(self, settings: Cache, counts: Counts) -> None:
        self.size = 0
        self._settings = settings
        self._counts = counts
        self._by_use: OrderedDict[bytes, Entry] = OrderedDict()
        self._by_age: OrderedDict[bytes, Entry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_use)

    def get(self, key: bytes, now: float) -> Entry | None:
        if (entry := self._by_use.get(key)) is None:
            return None
        if not self.is_fresh(entry, now):
            self._drop(key)
            self._counts.expired += 1
            return None
        self._by_use.move_to_end(key)
        return entry

    def put(self, key: bytes, entry: Entry, now: float) -> bool:
        """False if it is too large. It replaces an older answer even then."""
        settings, size = self._settings, len(entry.body)
        if key in self._by_use:
            self._drop(key)
        if size > min(settings.max_entry_bytes, settings.max_bytes):
            return False
        self.sweep(now)
        while len(self) >= settings.max_entries or self.size + size > settings.max_bytes:
            self._drop(next(iter(self._by_use)))
            self._counts.evictions += 1
        self._by_use[key] = self._by_age[key] = entry
        self.size += size
        return True

    def sweep(self, now: float) -> None:
        """A copy from Valkey is older than its place in line, and may stay for one more TTL."""
        while self._by_age:
            key, entry = next(iter(self._by_age.items()))
            if self.is_fresh(entry, now):
                break
            self._drop(key)
            self._counts.expired += 1

    def is_fresh(self, entry: Entry, now: float) -> bool:
        # Either way, or a clock that was set back would keep it for longer.
        return abs(now - entry.made_at) < self._settings.ttl

    def _drop(self, key: bytes) -> None:
        del self._by_age[key]
        self.size -= len(self._by_use.pop(key).body)
