"""The tier in Valkey. It fails open: trouble there costs an upstream call, never a request."""

import asyncio
from math import ceil
from time import monotonic
from typing import Any

from msgspec import DecodeError, msgpack

from fairgate.cache.lru import Counts, Entry
from fairgate.config.schema import MIB
from fairgate.config.schema.cache import Cache
from fairgate.valkey import Argument, Valkey, ValkeyError

# After a failure, requests do not wait for Valkey for this long.
REST_SECONDS = 2.0
MAX_UNSENT_BYTES = 64 * MIB

_decode = msgpack.Decoder(Entry).decode


class Remote:
    """It has a connection of its own, so that no grant waits behind a large answer."""

    def __init__(self, valkey: Valkey, counts: Counts) -> None:
        self._valkey = valkey
        self._counts = counts
        self._calls: set[asyncio.Task[Any]] = set()
        self._resting_until = 0.0
        self._unsent = 0
        self._written, self._written_since = 0, monotonic()

    async def get(self, key: bytes, wait: float) -> Entry | None:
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

    def put(self, key: bytes, entry: Entry, settings: Cache) -> None:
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
