"""Attempts whose answers are not the client's as they come."""

from collections.abc import Iterator
from time import time

from fairgate import translate
from fairgate.inference.attempt import Attempt
from fairgate.wire.faults import Fault
from fairgate.wire.json import Object
from fairgate.wire.readers import Event
from fairgate.wire.stages import Stage


class TranslatedAttempt(Attempt):
    plan: translate.Plan  # set before it starts
    _reader: translate.Stream | None

    def on_end(self) -> None:
        if self._reader is not None:
            self._translate(self._reader, self._reader.end())
        super().on_end()

    def _open_stream(self, content_type: bytes) -> None:
        # Whatever it is called, a body that is not the provider's stream fails as it is read.
        call = self._call
        self._reader = self.plan.stream(
            self._heading(), call.prompt_estimate, self._max_bytes, wants_usage=call.wants_usage
        )

    def _relay(self, data: bytes) -> None:
        assert self._reader is not None
        self._translate(self._reader, self._reader.feed(data))

    def _translate(self, stream: translate.Stream, made: Iterator[Event]) -> None:
        fault = None
        try:
            self._held.extend(made)
        except Fault as error:
            fault = error.with_traceback(None)
        self._pass_on(stream, fault)

    def _answer(self, body: bytes) -> None:
        try:
            members, self._usage = self.plan.answer(
                body, self._heading(), self._call.prompt_estimate
            )
        except Fault as error:
            return self.fail(error.with_traceback(None))
        self._end(None)
        self.then.answer(members)

    def _heading(self) -> translate.Heading:
        return translate.Heading(self._call.model, self._reply.request_id, int(time()))


class MarkingStage:
    """Marks signed reasoning with its issuer, where the next turn may go to another."""

    def __init__(self, issuer: str, then: Stage) -> None:
        self._issuer = issuer
        self._then = then

    def answer(self, members: Object) -> None:
        self._then.answer(translate.marked_answer(members, self._issuer))

    def events(self, events: list[Event], *, last: bool) -> None:
        issuer = self._issuer
        self._then.events([translate.marked_event(event, issuer) for event in events], last=last)
