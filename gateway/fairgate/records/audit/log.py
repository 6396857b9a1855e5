"""Writes audit events in groups: whatever arrives during one commit shares the next."""

import asyncio
import logging
from collections import deque
from contextlib import suppress

from fairgate.infra.store import Database, StoreError
from fairgate.records.audit.appending import Draft, append, draft
from fairgate.records.audit.events import Event

MAX_WAITING = 10_000  # of each sort: those that a caller waits for, and notes
MAX_GROUP = 256
COMMIT_SECONDS = 5.0
RETRY_SECONDS = 1.0

log = logging.getLogger("fairgate.audit")


class AuditLog:
    """Records events that are not part of another transaction."""

    def __init__(self, db: Database) -> None:
        self.failures = 0  # appends and commits of notes that failed
        self.dropped = 0  # notes that were lost
        self.dropped_findings = 0  # those of them that came from guardrails
        self.lost = 0  # notes that still waited at shutdown
        self._db = db
        self._awaited: deque[tuple[Draft, asyncio.Future[None]]] = deque()
        self._notes: deque[Draft] = deque()
        self._writer: asyncio.Task[None] | None = None
        self._urgent = asyncio.Event()

    async def append(self, event: Event) -> None:
        """Waits until the event is durable. After a `StoreError` it may still be written."""
        if len(self._awaited) >= MAX_WAITING:
            self.failures += 1
            raise StoreError("too many audit entries are waiting to be written")
        written = asyncio.get_running_loop().create_future()
        self._awaited.append((draft(event), written))
        self._urgent.set()
        self._wake()
        await written

    def note(self, event: Event) -> None:
        """Queues an event. It outlasts an outage of the store, but not a crash or a full queue."""
        if len(self._notes) >= MAX_WAITING:
            self.dropped += 1
            self.dropped_findings += event.kind == "guardrail"
        else:
            self._notes.append(draft(event))
            self._wake()

    async def append_or_note(self, event: Event) -> None:
        """Appends an event, or queues it if the store fails."""
        try:
            await self.append(event)
        except StoreError:
            self.note(event)

    async def flush(self) -> None:
        """Waits until everything is written. If this is cancelled, so is the writing."""
        if self._writer is not None and not self._writer.done():
            await self._writer

    async def close(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.flush(), RETRY_SECONDS)
        self.lost = len(self._notes)
        if self.lost:
            log.error("%d audit entries could not be written and are lost", self.lost)

    def _wake(self) -> None:
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write_all(), name="audit log")

    async def _write_all(self) -> None:
        while self._awaited or self._notes:
            self._urgent.clear()
            if not await self._write_group():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._urgent.wait(), RETRY_SECONDS)

    async def _write_group(self) -> bool:
        notes = [self._notes[n] for n in range(min(len(self._notes), MAX_GROUP))]
        awaited = [self._awaited.popleft() for _ in range(min(len(self._awaited), MAX_GROUP))]
        try:
            async with self._db.transaction(COMMIT_SECONDS) as session:
                await append(session, notes + [one for one, _ in awaited])
        except BaseException as error:
            # Those behind are told too, or each group would add its own time-out to their wait.
            awaited += self._awaited
            self._awaited.clear()
            self.failures += len(awaited) or 1
            for _, written in awaited:
                if not written.done():
                    written.set_exception(StoreError(f"cannot write to the audit log: {error}"))
            if not isinstance(error, StoreError):
                raise
            log.log(logging.ERROR if awaited else logging.DEBUG, "audit append failed: %s", error)
            return False
        for _ in notes:
            self._notes.popleft()
        for _, written in awaited:
            if not written.done():
                written.set_result(None)
        return True
