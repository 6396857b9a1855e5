"""The stage that gives the caller its real values back. What stores an answer comes before it."""

from fairgate.guard.placeholders import Restorer
from fairgate.guard.weave import Batch, Weave
from fairgate.wire.endpoints import Endpoint
from fairgate.wire.errors import ApiError
from fairgate.wire.json import Object, encode
from fairgate.wire.readers import Event
from fairgate.wire.stages import Source, Stage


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
