"""A stream taken apart into its texts, and put together again once they have been changed."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from msgspec.json import decode

from fairgate.proxy.guard.splitters import End, Key, Part, Piece, Whole, splitter_for
from fairgate.proxy.guard.texts import TextSlot, slots_of
from fairgate.wire import faults
from fairgate.wire.endpoints import Endpoint
from fairgate.wire.readers import Event

T = TypeVar("T")
Packed = tuple[bytes, bytes]  # an event's name, and its members as JSON


class Thread(Generic[T]):
    """One growing text. Whoever changes it takes `fresh`, and sets `ready`."""

    def __init__(self, first: Piece, state: T) -> None:
        self.key = first.key
        self.carrier = first.carrier
        self.state = state
        self.fresh: list[str] = []
        self.closed = False
        self.ready = ""

    def take(self) -> str:
        text, self.fresh = "".join(self.fresh), []
        return text


class Batch(Generic[T]):
    """A thread stands where its first piece stood, and sends all that is ready from there."""

    def __init__(self) -> None:
        self.order: list[Whole | Thread[T]] = []
        self.threads: dict[Thread[T], None] = {}
        self.slots: list[TextSlot] = []

    def touch(self, thread: Thread[T]) -> None:
        if thread not in self.threads:
            self.threads[thread] = None
            self.order.append(thread)

    def events(self) -> list[Event]:
        return [
            each.event if isinstance(each, Whole) else each.carrier(each.ready)
            for each in self.order
            if isinstance(each, Whole) or each.ready
        ]


class Weave(Generic[T]):
    def __init__(self, endpoint: Endpoint, new_state: Callable[[], T]) -> None:
        self._split = splitter_for(endpoint)
        self._new_state = new_state
        self._open: dict[Key, Thread[T]] = {}

    def take(self, events: Iterable[Packed], *, last: bool, whole: bool = False) -> Batch[T]:
        """With `whole`, the one event is an answer that was not streamed."""
        batch = Batch[T]()
        try:
            for name, data in events:
                members = decode(data)
                if whole:
                    self._place(Whole((name, members), slots_of(members)), batch)
                else:
                    for part in self._split(name, members):
                        self._place(part, batch)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise faults.broken("its answer is not what this API returns").error from None
        if last:
            self._place(End(()), batch)
        return batch

    def _place(self, part: Part, batch: Batch[T]) -> None:
        if isinstance(part, Whole):
            batch.order.append(part)
            batch.slots += part.slots
        elif isinstance(part, Piece):
            if (thread := self._open.get(part.key)) is None:
                thread = self._open[part.key] = Thread(part, self._new_state())
            thread.fresh.append(part.text)
            thread.carrier = part.carrier
            batch.touch(thread)
        else:
            for key in [key for key in self._open if key[: len(part.prefix)] == part.prefix]:
                thread = self._open.pop(key)
                thread.closed = True
                batch.touch(thread)
