"""The stage that holds an answer back while it is checked, with one call in flight at a time.

The check of one attempt's answer, a batch of events at a time. It releases only what has been
masked, and then accepted by the classifiers.

The stage that gives the caller its real values back. What stores an answer comes before it.
"""

import asyncio
from contextlib import suppress

from fairgate.infra.web.app import as_api_error
from fairgate.proxy.guard.escapes import View
from fairgate.proxy.guard.placeholders import Restorer, masked
from fairgate.proxy.guard.review import aside
from fairgate.proxy.guard.scan import MAX_UNSETTLED, Findings, Scan
from fairgate.proxy.guard.screening import Screening
from fairgate.proxy.guard.splitters import Key, Whole
from fairgate.proxy.guard.texts import TextSlot
from fairgate.proxy.guard.weave import Batch, Packed, Weave
from fairgate.wire.endpoints import Endpoint
from fairgate.wire.errors import ApiError
from fairgate.wire.json import Object, encode
from fairgate.wire.readers import Event
from fairgate.wire.stages import Source, Stage

# Events wait for the next verdict, or for the first text, but no more of them than this.
MAX_WAITING_EVENTS = 1024


class _Text:
    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.written: list[str] = []
        self.masked: list[str] = []


class Inspection:
    def __init__(self, screening: Screening) -> None:
        self._screening = screening
        self._review = screening.review
        self._checks = checks = screening.plan.post
        self._weave = Weave(screening.endpoint, lambda: _Text(Scan(checks)))
        self._step = min((each.stream_check_bytes for each in checks.classifiers), default=0)
        # Responses repeats each text several times, and every copy must say the same.
        self._finished: dict[str, _Text] = {}
        self._altered: set[Key] = set()
        self._said: dict[_Text, None] = {}
        self._unjudged = 0
        self._waiting: list[Event] = []

    async def take(self, events: list[Packed], *, last: bool, whole: bool) -> list[Event]:
        size = sum(len(data) for _, data in events)
        batch = await aside(size, lambda: self._weave.take(events, last=last, whole=whole))
        texts = self._gather(batch)
        released = await self._review.advance(self._checks, [text.scan for text in texts])
        await aside(size, lambda: self._mask(batch, texts, released))
        self._waiting += batch.events()
        # Opening events alone would use up the chance of a retry, or of a plain refusal.
        due = self._said and self._unjudged >= self._step
        if not (due or last or len(self._waiting) >= MAX_WAITING_EVENTS):
            return []
        if self._step and self._unjudged:
            await self._judge()
        events_out, self._waiting = self._waiting, []
        return events_out

    def _gather(self, batch: Batch[_Text]) -> list[_Text]:
        """The texts to scan: the batch's threads, in order, and then its new whole ones."""
        texts = []
        for thread in batch.threads:
            text, fresh = thread.state, thread.take()
            text.written.append(fresh)
            text.scan.held += fresh
            text.scan.closed = thread.closed
            texts.append(text)
            if thread.closed:
                self._finished["".join(text.written)] = text
        for slot in batch.slots:
            if slot.text not in self._finished:
                texts.append(_Text(Scan(self._checks, slot.text, closed=True)))
                self._finished[slot.text] = texts[-1]
        return texts

    def _mask(
        self, batch: Batch[_Text], texts: list[_Text], released: list[tuple[str, Findings]]
    ) -> None:
        review, checks = self._review, self._checks
        for text, (piece, findings) in zip(texts, released, strict=True):
            review.count(checks, findings.counts)
            text.masked.append(masked(piece, findings.edits))
            if piece:
                self._said[text] = None
                self._unjudged += len(text.masked[-1].encode())
        review.tally.enforce("post")
        if any(len(text.scan.held) > MAX_UNSETTLED for text in texts):
            raise review.failure(list(checks.maskers.values()), "span_too_long")
        for thread, (_, findings) in zip(batch.threads, released, strict=False):
            thread.ready = thread.state.masked[-1]
            if findings.edits:
                self._altered.add(thread.key)
        for slot in batch.slots:
            self._put(slot, "".join(self._finished[slot.text].masked))
        for part in batch.order:
            if isinstance(part, Whole) and part.signs in self._altered:
                part.event[1]["delta"]["signature"] = ""

    @staticmethod
    def _put(slot: TextSlot, text: str) -> None:
        if text != slot.text:
            slot.put(text)
            if slot.is_thinking:
                slot.holder["signature"] = ""  # it vouches for another text

    async def _judge(self) -> None:
        said = ["".join(text.masked) for text in self._said]
        completion = await aside(
            sum(map(len, said)), lambda: "\n".join(View(text).text for text in said)
        )
        checks, self._unjudged = self._checks, 0
        await self._review.judge(checks, checks.classifiers, self._screening.messages, completion)


# Tokens gather for this long between two calls to the sidecar.
PAUSE_SECONDS = 0.1
# With this much waiting, the upstream is no longer read.
MAX_INBOX_BYTES = 256 * 1024


class GuardStage:
    """Its attempt owns it: it awaits `drained`, and calls `close` on every exit."""

    def __init__(self, screening: Screening, source: Source, then: Stage) -> None:
        self._screening = screening
        self._source = source
        self._then = then
        self._inbox: list[Packed] = []
        self._size = 0
        self._last = self._whole = False
        self._arrived = asyncio.Event()
        self._urgent = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def answer(self, members: Object) -> None:
        self._whole = True
        self.events([(b"", members)], last=True)

    def events(self, events: list[Event], *, last: bool) -> None:
        for name, members in events:
            self._inbox.append((name, data := encode(members)))
            self._size += len(data)
        self._last = last
        self._arrived.set()
        if last or self._size > MAX_INBOX_BYTES:
            self._urgent.set()
            self._source.hold(not last)
        if self._task is None:
            self._task = asyncio.create_task(self._run())

    async def drained(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task])

    def close(self) -> None:
        """What is still held is thrown away."""
        if (task := self._task) is not None:
            self._task = None
            task.cancel()
            self._screening.review.tally.close(self._screening.plan.post)

    async def _run(self) -> None:
        inspection = Inspection(self._screening)
        try:
            while not await self._pass_on(inspection):
                with suppress(TimeoutError):
                    async with asyncio.timeout(PAUSE_SECONDS):
                        await self._urgent.wait()
                await self._arrived.wait()
        except Exception as error:
            self._source.refuse(as_api_error(error))

    async def _pass_on(self, inspection: Inspection) -> bool:
        taken, last = self._inbox, self._last
        self._inbox, self._size = [], 0
        self._arrived.clear()
        self._urgent.clear()
        self._source.hold(False)
        events = await inspection.take(taken, last=last, whole=self._whole)
        if self._whole:
            self._then.answer(events[0][1])
        elif events or last:
            self._then.events(events, last=last)
        return last


class RestoreStage:
    """Thinking blocks keep their placeholders, since they are signed as they are."""

    def __init__(
        self, endpoint: Endpoint, values: dict[str, str], source: Source, then: Stage
    ) -> None:
        self._values = values
        self._weave = Weave(endpoint, lambda: Restorer(values))
        self._source = source
        self._then = then

    def answer(self, members: Object) -> None:
        if (events := self._restored([(b"", members)], last=True, whole=True)) is not None:
            self._then.answer(events[0][1])

    def events(self, events: list[Event], *, last: bool) -> None:
        if (restored := self._restored(events, last=last, whole=False)) is not None:
            self._then.events(restored, last=last)

    def _restored(self, events: list[Event], *, last: bool, whole: bool) -> list[Event] | None:
        packed = [(name, encode(members)) for name, members in events]
        try:
            return self._restore(self._weave.take(packed, last=last, whole=whole))
        except ApiError as error:
            self._source.refuse(error)
            return None

    def _restore(self, batch: Batch[Restorer]) -> list[Event]:
        for thread in batch.threads:
            thread.ready = thread.take()
            if thread.key[-1] != "thinking":
                thread.ready = thread.state.feed(thread.ready, last=thread.closed)
        for slot in batch.slots:
            if "[" in slot.text and not slot.is_thinking:
                slot.put(Restorer(self._values).feed(slot.text, last=True))
        return batch.events()
