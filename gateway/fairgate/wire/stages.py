"""The links of the chain that an answer passes through on its way to the client."""

from typing import Protocol

from fairgate.wire.errors import ApiError
from fairgate.wire.json import Object
from fairgate.wire.readers import Event
from fairgate.wire.usage import Usage


class Stage(Protocol):
    """Receives one `answer`, or `events` until the last. Members may still be raw bytes."""

    def answer(self, members: Object) -> None: ...

    def events(self, events: list[Event], *, last: bool) -> None:
        """Takes the next events. It must not keep the list, which the caller reuses."""


class Source(Protocol):
    """What a stage that holds things back can ask of the attempt that feeds it."""

    def hold(self, held: bool) -> None: ...

    def refuse(self, error: ApiError) -> None: ...


class Progress(Protocol):
    """How far a stream has been read, whether or not it is translated."""

    @property
    def started(self) -> bool: ...

    @property
    def heard(self) -> bool:
        """Whether the upstream has shown that it read the prompt."""

    finished: bool

    def usage(self) -> Usage: ...


class DiscardStage:
    """The stage of an answer whose client has left."""

    def answer(self, members: Object) -> None:
        pass

    def events(self, events: list[Event], *, last: bool) -> None:
        pass
