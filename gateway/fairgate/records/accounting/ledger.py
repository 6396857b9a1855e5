"""Takes usage records from requests, and writes them to the journal and then to the store.

While the journal fails or is slow, records go to the store straight from memory. If that fails
too, the ledger has a fault: requests are refused, and the records of those already let in are
saved in the journal's reserve.

Each step has its own task, so a slow store never delays the journal. A step removes its source
only after its target is durable, and the store ignores repeats. Any step may therefore be
cancelled, or the process killed, at any point.
"""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from time import monotonic

from msgspec import Struct

from fairgate.infra.config import schema
from fairgate.infra.store import Database, StoreError
from fairgate.records.accounting.background import BackgroundJob
from fairgate.records.accounting.faults import DESCRIPTIONS, WHOLE_DISK, Cause, cause_of
from fairgate.records.accounting.journal import Disk, Journal, probe
from fairgate.records.accounting.record import Record, encode
from fairgate.records.accounting.replay import BatchWriter, Replayer, log_lost

# Leaves the rest of the bound in docs/accounting.md, "The journal", to the write itself.
JOURNAL_DELAY = 0.04
STORE_DELAY = 0.25
STORE_RETRY = 0.75
ORPHAN_INTERVAL = 30.0
CHECK_INTERVAL = 0.5  # so that a full disk is noticed without a request
SLOW_DISK = 0.25  # after which records also go straight to the store
MAX_WAIT = 2.0  # for a record that neither has taken nor refused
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
    since: float
    in_reserve: bool = False


def require_disk(settings: schema.Store, state_dir: Path) -> None:
    """Raises `StoreError` if the store is on a disk that is full or read-only."""
    if settings.kind != "sqlite":
        return
    try:
        probe(state_dir)
    except OSError as error:
        if (cause := cause_of(error)) in WHOLE_DISK:
            raise StoreError(
                f"usage cannot be recorded: {DESCRIPTIONS[cause]} ({state_dir}: {error.strerror})."
                " Mend that and start again. Keep the journal folder: its records are stored then."
            ) from None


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
        self._past_journal = BackgroundJob("store from memory", self._write_past_journal)
        self._fresh: list[Record] = []
        # Encoded and not yet durable, as an ordered set.
        self._chunks: dict[_Chunk, None] = {}
        self._in_memory = 0
        self._dropped = 0
        self._check_due = True
        self._orphans_wait = False
        self._replaying_orphans = asyncio.Lock()
        self._closed = False
        self._tasks: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        await self._replay_orphans()
        with suppress(OSError):
            await self._to_journal.run()
        jobs = [
            self._past_journal.run_forever(JOURNAL_DELAY, STORE_DELAY),
            self._to_journal.run_forever(JOURNAL_DELAY, JOURNAL_DELAY),
            self._to_store.run_forever(STORE_DELAY, STORE_RETRY),
        ]
        if self._journal:
            jobs += [self._watch_for_orphans(), self._watch_disk()]
        self._tasks = [asyncio.create_task(job) for job in jobs]

    def add(self, record: Record) -> None:
        """Queues a record, or counts it as dropped if the queue is full."""
        if self._closed or self._overflows():
            self._dropped += 1
            return
        if not self._fresh:
            self._to_journal.wanted.set()
            self._past_journal.wanted.set()
        self._fresh.append(record)
        self._in_memory += 1

    @property
    def accepting(self) -> bool:
        """False when requests should be refused because their records could not be kept."""
        return not (self._settings.fail_closed and self.fault())

    def fault(self) -> Cause | None:
        """Says why a new record could be made durable neither in the journal nor in the store."""
        if cause := self._journal_fault():
            if cause in WHOLE_DISK and self._settings.kind == "sqlite":
                return cause
            oldest = next(iter(self._chunks), None)
            if oldest and (self._past_journal.error or monotonic() - oldest.since > MAX_WAIT):
                return cause
        return "queue_full" if self._in_memory >= self._capacity() else None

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
        lost = [chunk for chunk in self._chunks if not chunk.in_reserve]
        if self._journal:
            with suppress(OSError):
                await self._disk.run(self._journal.close, len(lost) < len(self._chunks))
        self._disk.close()
        self._dropped += sum(chunk.count for chunk in lost)
        self._in_memory = 0
        log_lost(line for chunk in lost for line in chunk.data.splitlines())
        if self._dropped:
            log.error("%d usage records were lost", self._dropped)

    def _journal_fault(self) -> Cause | None:
        if self._disk.busy_for() > SLOW_DISK:
            return "disk_hung"
        error = self._to_journal.error
        return cause_of(error) if error else None

    def _without_journal(self) -> bool:
        return self._journal is None or self._journal_fault() is not None

    def _capacity(self) -> int:
        """The queue's size: smaller while neither the journal nor the store can be written."""
        nowhere_to_write = self._past_journal.error and self._without_journal()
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
                await self._past_journal.run()
                await self._to_store.run()
                if self._orphans_wait:
                    await self._store_orphans()
        except TimeoutError:
            raise StoreError(f"usage records are still being stored after {timeout:g} s") from None
        except OSError as error:
            raise StoreError(f"the journal cannot be read: {error.strerror}") from error

    def _encode_fresh(self) -> None:
        fresh, self._fresh = self._fresh, []
        for start in range(0, len(fresh), RECORDS_PER_CHUNK):
            records = fresh[start : start + RECORDS_PER_CHUNK]
            self._chunks[_Chunk(encode(records), len(records), monotonic())] = None

    async def _write_journal(self) -> bool:
        self._encode_fresh()
        if (journal := self._journal) is None:
            return False
        try:
            for chunk in list(self._chunks):
                if chunk in self._chunks:
                    await self._disk.run(journal.append, chunk.data, chunk.count)
                    self._release(chunk)
                    self._to_store.wanted.set()
        except OSError:
            # Not while the store takes them, or the reserve would be used up before it is needed.
            if self._closed or self.fault():
                await self._save_in_reserve(journal)
            raise
        if self._closed:
            return False
        if self._check_due or self._to_journal.error:
            self._check_due = False
            with suppress(OSError):  # serving goes on with less of a reserve
                await self._disk.run(journal.renew_reserve)
            await self._disk.run(journal.check)
        return True

    async def _save_in_reserve(self, journal: Journal) -> None:
        """The chunks also stay in memory, from where they go on once there is room."""
        with suppress(OSError):
            for chunk in [chunk for chunk in self._chunks if not chunk.in_reserve]:
                await self._disk.run(journal.save_in_reserve, chunk.data)
                chunk.in_reserve = True

    async def _write_past_journal(self) -> bool:
        chunks = []
        if self._without_journal():
            self._encode_fresh()
            chunks = list(self._chunks)
        for chunk in chunks:
            await self._replayer.store_lines(chunk.data)
            self._release(chunk)
        if self._in_memory:
            self._past_journal.wanted.set()  # the journal may yet turn out to be slow
        return bool(chunks)

    async def _write_store(self) -> bool:
        if not (self._journal and self._journal.records):
            return False
        await self._replayer.replay_own(self._journal)
        return True

    def _release(self, chunk: _Chunk) -> None:
        # Both steps may have carried it, if the journal came back meanwhile.
        if chunk in self._chunks:
            del self._chunks[chunk]
            self._in_memory -= chunk.count
        if not self._chunks:
            self._past_journal.error = None  # it must not count against the next outage

    async def _watch_disk(self) -> None:
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            self._check_due = True
            self._to_journal.wanted.set()

    async def _watch_for_orphans(self) -> None:
        while True:
            await asyncio.sleep(ORPHAN_INTERVAL)
            await self._replay_orphans()

    async def _replay_orphans(self) -> None:
        try:
            await self._store_orphans()
        except (StoreError, OSError) as error:
            log.error("orphaned journals will be replayed later: %s", error)

    async def _store_orphans(self) -> None:
        """If the store fails, each flush tries again, so that no report leaves them out."""
        async with self._replaying_orphans:
            try:
                await self._replayer.replay_orphans()
            except StoreError:
                self._orphans_wait = True
                raise
            self._orphans_wait = False
