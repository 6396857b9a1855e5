"""Request logs: the requests of the teams that `logging` blocks name, in batches for an export.

A request only leaves its record in a list. Lines are made and compressed later, many at a time.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic

from fairgate.accounting.record import Record
from fairgate.accounting.request_logs_format import Batch, Content, line
from fairgate.config.schema import KIB, MIB
from fairgate.config.schema.exports import Logging
from fairgate.exports.backlog import Parcel

GATHER_SECONDS = 0.05
MAX_UNPACKED_BYTES = 128 * MIB
RECORD_BYTES = KIB  # what a record without content counts for

_Entry = tuple[Logging, Record, Content | None]


class RequestLogs:
    def __init__(self, send: Callable[[Parcel], None], on_drop: Callable[[str], None]) -> None:
        """`on_drop` is given the export of a request for which there was no room."""
        self._send = send
        self._on_drop = on_drop
        self._of_team: dict[str, Logging] = {}
        self._entries: list[_Entry] = []
        self._unpacked_bytes = 0
        self._batches: dict[Logging, Batch] = {}  # touched only by whoever has the turn
        self._turn = asyncio.Lock()
        self._news = asyncio.Event()

    def configure(self, blocks: Iterable[Logging]) -> None:
        self._of_team = {team: block for block in blocks for team in block.teams}

    def open(self, team: str) -> "Transcript | None":
        if (block := self._of_team.get(team)) is None:
            return None
        return Transcript(self, block.max_content_bytes if block.content else 0)

    def add(self, record: Record, content: Content | None) -> None:
        # The block in force now decides, so that a reload can stop content from being kept.
        if (block := self._of_team.get(record.team)) is None:
            return
        content = content if block.content else None
        size = RECORD_BYTES + (len(content.request) + len(content.response) if content else 0)
        if self._unpacked_bytes + size > MAX_UNPACKED_BYTES:
            return self._on_drop(block.destination)
        self._unpacked_bytes += size
        self._entries.append((block, record, content))
        self._news.set()

    async def run(self) -> None:
        while True:
            async with self._turn:
                due = min((batch.due for batch in self._batches.values()), default=None)
            with suppress(TimeoutError):
                async with asyncio.timeout(None if due is None else due - monotonic()):
                    await self._news.wait()
            await asyncio.sleep(GATHER_SECONDS)
            self._news.clear()
            await self._pack(monotonic())

    async def flush(self) -> None:
        await self._pack(float("inf"))

    async def _pack(self, now: float) -> None:
        async with self._turn:
            entries, self._entries, size = self._entries, [], self._unpacked_bytes
            if not (entries or self._batches):
                return
            try:
                parcels = await asyncio.to_thread(self._fill, entries, now)
            finally:
                self._unpacked_bytes -= size
            for parcel in parcels:
                self._send(parcel)

    def _fill(self, entries: list[_Entry], now: float) -> list[Parcel]:
        batches, ready = self._batches, []
        for block, record, content in entries:
            text = line(record, content)
            if block in batches and not batches[block].has_room_for(text):
                ready.append(batches.pop(block))
            if block not in batches:
                batches[block] = Batch(block)
            batches[block].add(text)
            if batches[block].records >= block.batch_records:
                ready.append(batches.pop(block))
        ready += [batches.pop(block) for block in list(batches) if batches[block].due <= now]
        return [batch.seal() for batch in ready]


class Transcript:
    """Keeps the first `limit` bytes of each body; with a limit of 0 there is no content."""

    def __init__(self, logs: RequestLogs, limit: int) -> None:
        self._logs = logs
        self._limit = limit
        self._request = b""
        self._answer = bytearray()
        self._request_cut = self._answer_cut = False

    def request(self, body: bytes) -> None:
        self._request, self._request_cut = bytes(body[: self._limit]), len(body) > self._limit

    def answer(self, data: bytes) -> None:
        if not self._answer_cut:
            room = self._limit - len(self._answer)
            self._answer += data[:room]
            self._answer_cut = len(data) > room

    def close(self, record: Record) -> None:
        content = Content(self._request, self._request_cut, self._answer, self._answer_cut)
        self._logs.add(record, content if self._limit else None)
