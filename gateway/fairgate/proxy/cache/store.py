"""Both tiers as one: the process's own, then Valkey.

The answers that one process keeps. Time is an argument.

The tier in Valkey. It fails open: trouble there costs an upstream call, never a request.
"""

import asyncio
from collections import OrderedDict
from dataclasses import dataclass
from math import ceil
from time import monotonic, time
from typing import Any

from msgspec import DecodeError, Struct, msgpack

from fairgate.infra.config.schema import MIB
from fairgate.infra.config.schema.services import Cache
from fairgate.infra.valkey import Argument, Valkey, ValkeyError


class CachedAnswer(Struct, frozen=True, gc=False):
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
        self._by_use: OrderedDict[bytes, CachedAnswer] = OrderedDict()
        self._by_age: OrderedDict[bytes, CachedAnswer] = OrderedDict()

    def __len__(self) -> int:
        return len(self._by_use)

    def get(self, key: bytes, now: float) -> CachedAnswer | None:
        if (entry := self._by_use.get(key)) is None:
            return None
        if not self.is_fresh(entry, now):
            self._drop(key)
            self._counts.expired += 1
            return None
        self._by_use.move_to_end(key)
        return entry

    def put(self, key: bytes, entry: CachedAnswer, now: float) -> bool:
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

    def is_fresh(self, entry: CachedAnswer, now: float) -> bool:
        # Either way, or a clock that was set back would keep it for longer.
        return abs(now - entry.made_at) < self._settings.ttl

    def _drop(self, key: bytes) -> None:
        del self._by_age[key]
        self.size -= len(self._by_use.pop(key).body)


# After a failure, requests do not wait for Valkey for this long.
REST_SECONDS = 2.0
MAX_UNSENT_BYTES = 64 * MIB

_decode = msgpack.Decoder(CachedAnswer).decode


class ValkeyTier:
    """It has a connection of its own, so that no grant waits behind a large answer."""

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
    def __init__(self, settings: Cache, counts: Counts, remote: ValkeyTier | None) -> None:
        self.settings = settings
        self.counts = counts
        self.local = Lru(settings, counts)
        self._remote = remote if settings.shared else None

    async def get(self, key: bytes) -> CachedAnswer | None:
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

    def put(self, key: bytes, entry: CachedAnswer) -> None:
        if self.local.put(key, entry, time()) and self._remote is not None:
            self._remote.put(key, entry, self.settings)
