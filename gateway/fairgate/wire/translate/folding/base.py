"""What the assemblers share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from fairgate.wire.json import Object
from fairgate.wire.usage import Usage


class StreamFolder(ABC):
    """Works on plain events, which it may keep and change."""

    @abstractmethod
    def add(self, event: Object) -> None: ...

    @abstractmethod
    def answer(self, usage: Usage) -> Object:
        """Raises `ValueError` if the events make no whole answer."""

    @staticmethod
    @abstractmethod
    def unfold(answer: Object) -> Iterator[Object]: ...

    @staticmethod
    @abstractmethod
    def ended_well(answer: Object) -> bool: ...


class Rope(list[str]):
    """A text that is still growing; adding to a string would copy it each time."""


def grow(holder: Object, name: str, text: str) -> None:
    if not isinstance(rope := holder.get(name), Rope):
        rope = holder[name] = Rope([rope or ""])
    rope.append(text)


def tied(value: Any) -> Any:
    if isinstance(value, Rope):
        return "".join(value)
    if isinstance(value, dict):
        return {name: tied(member) for name, member in value.items()}
    return [tied(item) for item in value] if isinstance(value, list) else value


def overlay(holder: Object, later: Object) -> None:
    """A null never replaces what is known."""
    holder |= {name: v for name, v in later.items() if v is not None or name not in holder}
