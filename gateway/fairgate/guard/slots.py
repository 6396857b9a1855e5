"""A place in a decoded request or answer that holds a text."""

import json
from typing import Any

from fairgate.guard.plans import uncheckable
from fairgate.wire.json import Object, encode


class Slot:
    """Anything but a string is read as one JSON document, with its keys and numbers."""

    __slots__ = ("holder", "key", "place", "role", "text")

    def __init__(self, holder: Any, key: str | int, role: str = "", place: str = "") -> None:
        self.holder = holder
        self.key = key
        self.role = role  # as classifiers are told; without one, they are not shown it
        self.place = place
        value = holder[key]
        if type(value) is not str:
            value = encode(value if isinstance(value, dict | list) else [value]).decode()
        self.text: str = value

    @property
    def is_thinking(self) -> bool:
        return self.key == "thinking" and self.holder.get("type") == "thinking"

    def put(self, text: str) -> None:
        self.text, old = text, self.holder[self.key]
        if type(old) is str:
            self.holder[self.key] = text
            return
        try:
            value = json.loads(text, object_pairs_hook=_with_every_key)
        except (ValueError, RecursionError):
            raise uncheckable("a mask would break a JSON value") from None
        self.holder[self.key] = value if isinstance(old, dict | list) else value[0]


class NameSlot(Slot):
    """A member's name. It must come after its value's slot."""

    __slots__ = ()

    def __init__(self, holder: Object, name: str) -> None:
        self.holder, self.key, self.text, self.role, self.place = holder, name, name, "", ""

    def put(self, text: str) -> None:
        self.holder[text] = self.holder.pop(self.text)
        self.text = text


def _with_every_key(pairs: list[tuple[str, Any]]) -> Object:
    # Two addresses as keys both become [EMAIL].
    members: Object = {}
    for position, (name, value) in enumerate(pairs):
        members[f"{name} {position + 1}" if name in members else name] = value
    return members
