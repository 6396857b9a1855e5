"""For a cache: a stream can fill it and be served from it, as can a whole answer."""

from fairgate.wire.json import Object
from fairgate.wire.readers import Event
from fairgate.wire.translate.events import MISSHAPEN, as_event, as_members, as_plain
from fairgate.wire.translate.folding.base import StreamFolder
from fairgate.wire.translate.folding.chat import ChatFolder
from fairgate.wire.translate.folding.messages import MessagesFolder
from fairgate.wire.translate.folding.responses import ResponsesFolder
from fairgate.wire.usage import Usage

FOLDERS: dict[str, type[StreamFolder]] = {
    "chat": ChatFolder,
    "completions": ChatFolder,
    "messages": MessagesFolder,
    "responses": ResponsesFolder,
}


class Assembler:
    """Never raises, and never changes an event. Its caller bounds how much it is given."""

    def __init__(self, api: str) -> None:
        self._folder: StreamFolder | None = FOLDERS[api]()

    def add(self, event: Event) -> None:
        if self._folder is not None:
            try:
                self._folder.add(as_plain(event[1]))
            except MISSHAPEN:
                self._folder = None

    def answer(self, usage: Usage) -> Object | None:
        """None unless the events make a whole answer. `usage` serves if they carry none."""
        try:
            return as_members(self._folder.answer(usage)) if self._folder else None
        except MISSHAPEN:
            return None


def replay(api: str, answer: Object, *, wants_usage: bool) -> list[Event]:
    """The events of an answer that is `reusable`."""
    events = FOLDERS[api].unfold(as_plain(answer))
    return [as_event(event) for event in events if wants_usage or event.get("choices") != []]


def reusable(api: str, answer: Object) -> bool:
    """Whether it can be replayed, and ended for a reason that its API has a name for."""
    if api not in FOLDERS:
        return True
    try:
        ended_well = FOLDERS[api].ended_well(as_plain(answer))
        return ended_well and bool(replay(api, answer, wants_usage=False))
    except MISSHAPEN:
        return False
