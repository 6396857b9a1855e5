"""Takes usage records from requests, and writes them to the journal and then to the store.

While there is no journal to write to, records go to the store straight from memory.

Two tasks drive the two steps, so a slow store never delays the journal. Each step removes its
source only after its target is durable, and the store ignores repeats. Any step may therefore be
cancelled, or the process killed, at any point.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from fairgate.infra.config import schema
from fairgate.infra.store import Database, StoreError
from fairgate.records.accounting.journal import Disk, Journal
from fairgate.records.accounting.record import Record, encode
from fairgate.records.accounting.replay import BatchWriter, Replayer

# Leaves the rest of the bound in docs/accounting.md, "The journal", to the write itself.
JOURNAL_DELAY = 0.04
STORE_DELAY = 0.25
STORE_RETRY = 0.75
ORPHAN_INTERVAL = 30.0
FLUSH_TIMEOUT = 10.0
CLOSE_TIMEOUT = 3.0
RECORDS_PER_CHUNK = 2000
# Room beyond `queue_size`, for bursts and for requests that were let in before it was reached.
HEADROOM = 100_000

log = logging.getLogger(__name__)


class LedgerStats(Struct, frozen=True):
    queued: int  # in memory or in this process's journal
    written: int  # rows added to the store, replayed orphans included
    failed: int  # unreadable or refused by the store, and written to a `.rejected` file
    dropped: int  # lost, because neither the journal nor the store took them


class _Chunk(Struct, eq=False):
    data: bytes
    count: int


class Ledger:
    """Queues usage records without waiting, and stores them in the background."""

    def __init__(
        self, db: Database, *, journal_dir: Path | None, settings: schema.Store, half_life: float
    ) -> None:
        self._settings = settings
        self._disk = Disk()
        self._journal = Journal(journal_dir) if journal_dir else None
        self._writer = BatchWriter(db, batch_size=settings.batch_size, half_life=half_life)
        self._replayer = Replayer(self._writer, self._disk, journal_dir)
        self._to_journal = BackgroundJob("journal", self._write_journal)
        self._to_store = BackgroundJob("store", self._write_store)
        self._fresh: list[Record] = []
        # Encoded and not yet durable, as an ordered set.
        self._chunks: dict[_Chunk, None] = {}
        self._in_memory = 0
        self._dropped = 0
        self._closed = False
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._replay_orphans()
        jobs = [
            self._to_journal.run_forever(JOURNAL_DELAY, JOURNAL_DELAY),
            self._to_store.run_forever(STORE_DELAY, STORE_RETRY),
        ]
        if self._journal:
            jobs.append(self._watch_for_orphans())
        self._tasks = [asyncio.create_task(job) for job in jobs]

    def add(self, record: Record) -> None:
        """Queues a record, or counts it as dropped if the queue is full."""
        if self._closed or self._overflows():
            self._dropped += 1
            return
        if not self._fresh:
            self._to_journal.wanted.set()
        self._fresh.append(record)
        self._in_memory += 1

    @property
    def accepting(self) -> bool:
        """False when requests should be refused because their records could not be kept."""
        return not (self._settings.fail_closed and self._in_memory >= self._capacity())

    def stats(self) -> LedgerStats:
        queued = self._in_memory + (self._journal.records if self._journal else 0)
        dropped = self._dropped + self._replayer.vanished
        return LedgerStats(queued, self._writer.written, self._replayer.failed, dropped)

    async def flush(self) -> None:
        """Waits until every record added before the call is stored or rejected."""
        await self._flush(FLUSH_TIMEOUT)

    async def close(self) -> None:
        """Stores what it can in time. The rest stays in the journal for the next process."""
        if self._closed:
            return
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        with suppress(StoreError):
            await self._flush(CLOSE_TIMEOUT)
        self._closed = True
        with suppress(OSError):
            await self._to_journal.run()
        if self._journal:
            with suppress(OSError):
                await self._disk.run(self._journal.close)
        self._disk.close()
        self._dropped += self._in_memory
        self._in_memory = 0
        if self._dropped:
            log.error("%d usage records were lost", self._dropped)

    def _without_journal(self) -> bool:
        return self._journal is None or self._to_journal.failing

    def _capacity(self) -> int:
        """The queue's size: smaller while neither the journal nor the store can be written."""
        nowhere_to_write = self._without_journal() and self._to_store.failing
        return self._settings.queue_size + (0 if nowhere_to_write else HEADROOM)

    def _overflows(self) -> bool:
        """Whether to drop a record. With `fail_closed`, requests in flight get extra room."""
        return self._in_memory >= self._capacity() + (HEADROOM if self._settings.fail_closed else 0)

    async def _flush(self, timeout: float) -> None:
        if self._closed:
            raise StoreError("the ledger is closed")
        try:
            async with asyncio.timeout(timeout):
                with suppress(OSError):
                    await self._to_journal.run()
                await self._to_store.run()
        except TimeoutError:
            raise StoreError(f"usage records are still being stored after {timeout:g} s") from None
        except OSError as error:
            raise StoreError(f"the journal cannot be read: {error.strerror}") from error

    async def _write_journal(self) -> bool:
        fresh, self._fresh = self._fresh, []
        for start in range(0, len(fresh), RECORDS_PER_CHUNK):
            records = fresh[start : start + RECORDS_PER_CHUNK]
            self._chunks[_Chunk(encode(records), len(records))] = None
        if not self._chunks:
            return False
        try:
            for chunk in list(self._chunks):
                if self._journal and chunk in self._chunks:
                    await self._disk.run(self._journal.append, chunk.data, chunk.count)
                    self._release(chunk)
        finally:
            self._to_store.wanted.set()
        return True

    async def _write_store(self) -> bool:
        unjournalled = list(self._chunks) if self._without_journal() else []
        for chunk in unjournalled:
            await self._replayer.store_lines(chunk.data)
            self._release(chunk)
        if self._journal and self._journal.records:
            await self._replayer.replay_own(self._journal)
            return True
        return bool(unjournalled)

    def _release(self, chunk: _Chunk) -> None:
        # Both steps may have carried it, if the journal came back meanwhile.
        if chunk in self._chunks:
            del self._chunks[chunk]
            self._in_memory -= chunk.count

    async def _watch_for_orphans(self) -> None:
        while True:
            await asyncio.sleep(ORPHAN_INTERVAL)
            await self._replay_orphans()

    async def _replay_orphans(self) -> None:
        try:
            await self._replayer.replay_orphans()
        except (StoreError, OSError) as error:
            log.error("orphaned journals will be replayed later: %s", error)


class BackgroundJob:
    """Runs `work` a moment after it is wanted, and again until it succeeds.

    `work` returns False if it found nothing to write, which says nothing about `target`'s health.
    """

    def __init__(self, target: str, work: Callable[[], Awaitable[bool]]) -> None:
        self.wanted = asyncio.Event()
        self.failing = False
        self._target = target
        self._work = work
        self._lock = asyncio.Lock()

    async def run_forever(self, delay: float, pause_after_failure: float) -> None:
        while True:
            await self.wanted.wait()
            await asyncio.sleep(delay)
            self.wanted.clear()
            try:
                await self.run()
            except Exception:
                # `run` has logged it and asked for another run.
                await asyncio.sleep(pause_after_failure)

    async def run(self) -> None:
        async with self._lock:
            try:
                wrote = await self._work()
            except Exception as error:
                if not self.failing:
                    bug = not isinstance(error, OSError | StoreError)
                    log.error("usage is not reaching the %s: %s", self._target, error, exc_info=bug)
                self.failing = True
                self.wanted.set()
                raise
            if wrote and self.failing:
                log.info("usage is reaching the %s again", self._target)
                self.failing = False
