"""An upstream's stream in the client's own API, from its bytes to its events."""

from fairgate import translate
from fairgate.wire import faults
from fairgate.wire.faults import Fault
from fairgate.wire.readers import Event, Reader, Splice
from fairgate.wire.splicing import Write
from fairgate.wire.sse import EventSplitter, EventTooLarge

# Opening events are held until content follows, but no more of them than this.
MAX_HELD_BYTES = 1024 * 1024


class NativeStream:
    def __init__(self, api: str, reader: Reader, max_event_bytes: int) -> None:
        self.reader = reader
        self._api = api
        self._max_event_bytes = max_event_bytes
        self._splitter = EventSplitter(max_event_bytes)
        self._held_bytes = 0

    def read(self, data: bytes, events: list[Event]) -> Fault | None:
        """Adds to `events`, also those that come before a fault."""
        reader, fault = self.reader, None
        try:
            for name, payload in self._splitter.feed(data):
                if event := reader.read(name, payload):
                    events.append(event)
                if reader.finished:
                    break
        except Fault as error:
            fault = error.with_traceback(None)
            if error.event is not None:
                fault = translate.stream_fault(self._api, error.event)
        except EventTooLarge:
            fault = faults.too_large(self._max_event_bytes)
        except (ValueError, RecursionError):
            fault = faults.broken("it sent an event that is not what this API streams")
        if not reader.started:
            self._held_bytes += len(data) if events else 0
            reader.started = self._held_bytes > MAX_HELD_BYTES
        return fault

    def shortcut(self, write: Write) -> Splice | None:
        """What may be offered the next bytes before `read` is."""
        splice = self.reader.shortcut(write, self._max_event_bytes)
        return splice if splice and self._splitter.is_between_events() else None
