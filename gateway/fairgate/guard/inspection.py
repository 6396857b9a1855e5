"""The check of one attempt's answer, a batch of events at a time. It releases only what has been
masked, and then accepted by the classifiers."""

from fairgate.guard.escapes import View
from fairgate.guard.placeholders import masked
from fairgate.guard.review import aside
from fairgate.guard.scan import MAX_UNSETTLED, Findings, Scan
from fairgate.guard.screening import Screening
from fairgate.guard.slots import Slot
from fairgate.guard.splitters import Key, Whole
from fairgate.guard.weave import Batch, Packed, Weave
from fairgate.wire.readers import Event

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
    def _put(slot: Slot, text: str) -> None:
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
