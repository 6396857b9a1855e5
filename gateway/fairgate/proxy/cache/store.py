"""Where cached answers are kept: in the process's memory, and behind that in Valkey.

The Valkey tier fails open: trouble there costs an upstream call, never a request.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from time import monotonic, time
from typing import Any

from cachetools import TLRUCache
from msgspec import DecodeError, Struct, msgpack

from fairgate.infra.config.schema import MIB
from fairgate.infra.config.schema.services import Cache
from fairgate.infra.valkey import Argument, Valkey, ValkeyError

# After a failure, requests do not wait for Valkey for this long.
REST_SECONDS = 2.0
MAX_UNSENT_BYTES = 64 * MIB


class CachedAnswer(Struct, frozen=True, gc=False):
    """A stored answer. Valkey holds these too, so a new meaning needs a new `lookup.VERSION`."""

    body: bytes  # the whole answer, as the guardrails left it
    made_at: float  # Unix time, so that all copies expire together
    provider: str  # the kind of upstream
    flagged: bool  # by a guardrail


_decode = msgpack.Decoder(CachedAnswer).decode


@dataclass(slots=True)
class Counts:
    """The cache's counters, which outlast reloads."""

    hits: int = 0
    misses: int = 0
    evictions: int = 0
    expired: int = 0
    remote_hits: int = 0
    remote_errors: int = 0
    coalesced: int = 0
    flights: int = 0


class _CountingCache(TLRUCache[bytes, CachedAnswer]):
    """Holds up to `max_bytes` of answers, and counts those that it drops."""

    def __init__(self, settings: Cache, counts: Counts, timer: Callable[[], float]) -> None:
        super().__init__(
            settings.max_bytes,
            ttu=lambda _key, entry, _now: entry.made_at + settings.ttl,
            timer=timer,
            getsizeof=lambda entry: len(entry.body),
        )
        self._counts = counts

    def expire(self, time: float | None = None) -> list[tuple[bytes, CachedAnswer]]:
        expired = super().expire(time)
        self._counts.expired += len(expired)
        return expired

    def popitem(self) -> tuple[bytes, CachedAnswer]:
        self._counts.evictions += 1
        return super().popitem()


class MemoryTier:
    """The answers in this process. Expired ones go first, then the least recently used.

    `now` is Unix time.
    """

    def __init__(self, settings: Cache, counts: Counts) -> None:
        self._settings = settings
        self._counts = counts
        self._now = 0.0
        self._answers = _CountingCache(settings, counts, lambda: self._now)

    def __len__(self) -> int:
        return len(self._answers)

    @property
    def size(self) -> int:
        return int(self._answers.currsize)

    def get(self, key: bytes, now: float) -> CachedAnswer | None:
        self.sweep(now)
        entry = self._answers.get(key)
        if entry is None or self.is_fresh(entry, now):
            return entry
        del self._answers[key]
        self._counts.expired += 1
        return None

    def put(self, key: bytes, entry: CachedAnswer, now: float) -> bool:
        """Returns False if the answer is too large. An older one is removed even then."""
        settings = self._settings
        self.sweep(now)
        self._answers.pop(key, None)
        if len(entry.body) > min(settings.max_entry_bytes, settings.max_bytes):
            return False
        if len(self) >= settings.max_entries:
            self._answers.popitem()
        self._answers[key] = entry
        return True

    def sweep(self, now: float) -> None:
        """Drops the answers that have expired."""
        self._now = now
        self._answers.expire(now)

    def is_fresh(self, entry: CachedAnswer, now: float) -> bool:
        # In both directions, or a clock that was set back would keep an answer for longer.
        return abs(now - entry.made_at) < self._settings.ttl


class ValkeyTier:
    """The answers in Valkey, on a connection of their own so that no grant waits behind one."""

    def __init__(self, valkey: Valkey, counts: Counts) -> None:
        self._valkey = valkey
        self._counts = counts
        self._calls: set[asyncio.Task[Any]] = set()
        self._resting_until = 0.0
        self._unsent = 0
        self._written, self._written_since = 0, monotonic()

    async def get(self, key: bytes, wait: float) -> CachedAnswer | None:
        if monotonic() < self._resting_until:
            return None
        # The call goes on after the wait, or a slow connection would never be made.
        call = self._start("GET", self._name(key))
        await asyncio.wait([call], timeout=wait)
        if not call.done():
            self._failed()
        elif not call.cancelled() and (value := call.result()) is not None:
            try:
                return _decode(value)
            except (DecodeError, UnicodeError):
                self._counts.remote_errors += 1
        return None

    def put(self, key: bytes, entry: CachedAnswer, settings: Cache) -> None:
        """Writes at most `max_bytes` in each TTL, since limits and grants need Valkey's memory."""
        now, size = monotonic(), len(entry.body)
        if now - self._written_since > settings.ttl:
            self._written, self._written_since = 0, now
        is_full = (
            self._written + size > settings.max_bytes or self._unsent + size > MAX_UNSENT_BYTES
        )
        if is_full or now < self._resting_until:
            return
        self._written += size
        self._unsent += size

        def sent(_: object) -> None:
            self._unsent -= size

        value, life = msgpack.encode(entry), ceil(settings.ttl * 1000)
        self._start("SET", self._name(key), value, "PX", life).add_done_callback(sent)

    async def close(self) -> None:
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)
        await self._valkey.close()

    def _name(self, key: bytes) -> str:
        return self._valkey.key(f"cache:{key.hex()}")

    def _start(self, *command: Argument) -> asyncio.Task[Any]:
        call = asyncio.create_task(self._call(command))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        return call

    async def _call(self, command: tuple[Argument, ...]) -> Any:
        try:
            return await self._valkey.call(*command)
        except ValkeyError:
            self._failed()
            return None

    def _failed(self) -> None:
        self._counts.remote_errors += 1
        self._resting_until = monotonic() + REST_SECONDS


class CacheStore:
    """Both tiers as one."""

    def __init__(self, settings: Cache, counts: Counts, remote: ValkeyTier | None) -> None:
        self.settings = settings
        self.counts = counts
        self.local = MemoryTier(settings, counts)
        self._remote = remote if settings.shared else None

    async def get(self, key: bytes) -> CachedAnswer | None:
        """Looks in memory, then in Valkey. It suspends only for Valkey."""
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

    def put(self, key: bytes, entry: CachedAnswer) -> None:
        if self.local.put(key, entry, time()) and self._remote is not None:
            self._remote.put(key, entry, self.settings)
