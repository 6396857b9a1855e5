"""A provider's bytes in, a client's events out."""

from collections.abc import Iterator

from fairgate.translate import failures
from fairgate.translate.events import as_event
from fairgate.translate.relay import Relay
from fairgate.wire import faults
from fairgate.wire.json import Object
from fairgate.wire.readers import Event
from fairgate.wire.sse import EventSplitter, EventTooLarge
from fairgate.wire.usage import Usage


class LineSplitter:
    """For JSON lines what `EventSplitter` is for server-sent events."""

    def __init__(self, max_line_bytes: int) -> None:
        self._max_line_bytes = max_line_bytes
        self._tail = bytearray()

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        *lines, rest = chunk.split(b"\n")
        if lines:
            lines[0] = bytes(self._tail) + lines[0]
            self._tail.clear()
        self._tail += rest
        if max(len(self._tail), *map(len, lines), 0) > self._max_line_bytes:
            raise EventTooLarge(f"a line exceeds {self._max_line_bytes} bytes")
        return [(b"", line) for line in lines if line.strip()]


class Stream:
    """`feed` and `end` yield as they go, so events that precede a `Fault` are not lost."""

    def __init__(self, api: str, relay: Relay, max_bytes: int, *, wants_usage: bool) -> None:
        self.finished = False
        self._api = api
        self._relay = relay
        self._max_bytes = max_bytes
        self._wants_usage = wants_usage
        self._splitter = (LineSplitter if relay.decoder.json_lines else EventSplitter)(max_bytes)
        self._sequence = 0

    @property
    def started(self) -> bool:
        """No event is yielded before there is content."""
        return self._relay.started

    def usage(self) -> Usage:
        return self._relay.usage()

    def feed(self, chunk: bytes) -> Iterator[Event]:
        return self._guarded(self._read(chunk))

    def end(self) -> Iterator[Event]:
        """For when the provider's body ends: yields the last events, or raises."""
        return self._guarded(self._read_last())

    def _read(self, chunk: bytes) -> Iterator[Object]:
        relay = self._relay
        for _, data in () if self.finished else self._splitter.feed(chunk):
            yield from relay.write(relay.decoder.event(data))
            if relay.size > self._max_bytes:
                raise faults.too_large(self._max_bytes)
            if relay.decoder.done:
                yield from self._close()
                return

    def _read_last(self) -> Iterator[Object]:
        try:
            yield from self._read(b"\n\n")
        except ValueError:
            raise failures.cut_short() from None
        if not self.finished:
            if self._relay.decoder.has_final_event:
                raise failures.cut_short()
            yield from self._close()

    def _close(self) -> Iterator[Object]:
        yield from self._relay.close()
        self.finished = True

    def _guarded(self, events: Iterator[Object]) -> Iterator[Event]:
        with failures.translating(self._api):
            try:
                for event in events:
                    if self._api == "responses":
                        event["sequence_number"] = self._sequence
                        self._sequence += 1
                    if self._wants_usage or event.get("choices") != []:
                        yield as_event(event)
            except EventTooLarge:
                raise faults.too_large(self._max_bytes) from None
