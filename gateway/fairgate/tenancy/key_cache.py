"""What the store has said about keys, remembered by digest.

Valid keys and misses are in separate maps, so no number of wrong keys can push out a right one.
"""

import asyncio
import logging
from collections import OrderedDict
from time import monotonic

from msgspec import Struct

from fairgate.store import StoreError
from fairgate.tenancy.keys import Key, Keys

MAX_VALID = 100_000
MAX_MISSES = 50_000
MAX_LOOKUPS = 1024
LOOKUP_TIMEOUT = 5.0
# While the store fails, a key that was valid is served for this long past its time to live.
STALE_SECONDS = 900.0
# How long such a key's request waits for the store, and the pause between attempts for it.
STALE_PATIENCE = 1.0
# After a failure those requests do not wait at all, for this long or until a look-up succeeds.
SUSPICION_SECONDS = 10.0

log = logging.getLogger(__name__)


class Caller(Struct, frozen=True, gc=False):
    key_id: str
    org: str
    team: str
    batch: bool = False
    project: str = ""
    user_id: str = ""  # of the key's owner
    tags: tuple[str, ...] = ()
    policy: str = ""  # the key's own
    models: frozenset[str] = frozenset()  # the team's list; empty allows all
    rpm: int = 0  # zero is no limit
    tpm: int = 0
    max_inflight: int = 0


class Entry(Struct, gc=False):
    caller: Caller
    fresh_until: float
    usable_until: float


class KeyCache:
    def __init__(self, keys: Keys, ttl: float) -> None:
        self.valid: OrderedDict[bytes, Entry] = OrderedDict()
        # The time until which each miss is believed.
        self.misses: OrderedDict[bytes, float] = OrderedDict()
        self._keys = keys
        self._ttl = ttl
        self._lookups: dict[bytes, asyncio.Task[bool]] = {}
        self._forgettings = 0
        self._suspect_until = 0.0

    async def resolve(self, digest: bytes) -> Caller | None:
        """None for a wrong key. Raises `StoreError` when there is no telling."""
        if self.misses.get(digest, 0.0) > monotonic():
            return None
        if await self._store_answers(digest):
            entry = self.valid.get(digest)
            return entry.caller if entry else None
        if entry := self._usable(digest):
            return entry.caller
        raise StoreError("the key could not be looked up")

    def forget(self, key_id: str) -> None:
        self._forgettings += 1
        for digest in [d for d, entry in self.valid.items() if entry.caller.key_id == key_id]:
            del self.valid[digest]

    async def close(self) -> None:
        lookups = list(self._lookups.values())
        for lookup in lookups:
            lookup.cancel()
        await asyncio.gather(*lookups, return_exceptions=True)

    def _usable(self, digest: bytes) -> Entry | None:
        entry = self.valid.get(digest)
        return entry if entry and monotonic() < entry.usable_until else None

    async def _store_answers(self, digest: bytes) -> bool:
        lookup = self._lookups.get(digest)
        if lookup is None:
            if len(self._lookups) >= MAX_LOOKUPS:
                return False
            # A task of its own, so that one client leaving does not fail the others who wait.
            lookup = self._lookups[digest] = asyncio.create_task(self._look_up(digest))
        has_fallback = self._usable(digest) is not None
        if has_fallback and monotonic() < self._suspect_until:
            return False
        await asyncio.wait([lookup], timeout=STALE_PATIENCE if has_fallback else None)
        if not lookup.done():
            self._suspect_store("it is slow")
            return False
        return not lookup.cancelled() and lookup.result()

    async def _look_up(self, digest: bytes) -> bool:
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT):
                key = await self._find(digest)
        except (StoreError, TimeoutError) as error:
            self._suspect_store(str(error) or "it did not answer")
            if entry := self.valid.get(digest):
                pause = min(self._ttl, STALE_PATIENCE)
                entry.fresh_until = min(monotonic() + pause, entry.usable_until)
            return False
        finally:
            del self._lookups[digest]
        self._suspect_until = 0.0
        self._remember(digest, key)
        return True

    async def _find(self, digest: bytes) -> Key | None:
        while True:
            forgettings = self._forgettings
            key = await self._keys.find(digest)
            # An answer that was on its way during a revocation may be from before it.
            if key is None or forgettings == self._forgettings:
                return key

    def _remember(self, digest: bytes, key: Key | None) -> None:
        self.valid.pop(digest, None)
        self.misses.pop(digest, None)
        expires = monotonic() + self._ttl
        if key is None:
            self.misses[digest] = expires
            if len(self.misses) > MAX_MISSES:
                self.misses.popitem(last=False)
        else:
            caller = Caller(key.id, key.org, key.team, key.class_ == "batch")
            self.valid[digest] = Entry(caller, expires, expires + STALE_SECONDS)
            if len(self.valid) > MAX_VALID:
                self.valid.popitem(last=False)

    def _suspect_store(self, reason: str) -> None:
        if monotonic() >= self._suspect_until:
            log.warning("keys cannot be checked against the store: %s", reason)
        self._suspect_until = monotonic() + SUSPICION_SECONDS
