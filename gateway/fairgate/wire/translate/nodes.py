"""Reads a client's JSON so that whatever is wrong with it is a 400 that says where."""

from collections.abc import Collection
from typing import Any, TypeVar

from fairgate.wire.errors import ApiError, invalid, quoted
from fairgate.wire.json import Object

T = TypeVar("T")
_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def untranslatable(param: str, what: str) -> ApiError:
    message = f"{what} cannot be translated for this model's provider (at '{param}')."
    return ApiError(400, "unsupported_parameter", message, param=param)


class Node:
    """An object of a request. Null counts as absent, and nothing is ever changed."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise invalid(path, f"'{path}' must be an object.")
        self.value: Object = value
        self.path = path
        self._read: set[str] = set()

    def at(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def raw(self, name: str) -> Any:
        """Returns a member unchecked, and notes it as read."""
        self._read.add(name)
        return self.value.get(name)

    def get(self, name: str, kind: type[T]) -> T | None:
        value: T | None = self.raw(name)
        if value is None or type(value) is kind or (kind is float and type(value) is int):
            return value
        raise self.wrong(name, _KINDS[kind])

    def need(self, name: str, kind: type[T]) -> T:
        if (value := self.get(name, kind)) is None:
            raise invalid(self.at(name), f"'{self.at(name)}' is required.")
        return value

    def text(self, name: str) -> str:
        return self.get(name, str) or ""

    def one_of(self, name: str, words: Collection[str]) -> str | None:
        if (word := self.get(name, str)) is not None and word not in words:
            raise self.wrong(name, f"one of {', '.join(words)}")
        return word

    def count(self, name: str) -> int | None:
        if (count := self.get(name, int)) is not None and not 0 < count < 2**31:
            raise self.wrong(name, "a whole number above 0")
        return count

    def strings(self, name: str) -> list[str]:
        value = self.raw(name)
        items = [] if value is None else value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise self.wrong(name, "a string or a list of strings")
        return items

    def child(self, name: str) -> "Node":
        return Node(self.get(name, dict) or {}, self.at(name))

    def children(self, name: str) -> list["Node"]:
        path = self.at(name)
        return [Node(item, f"{path}[{n}]") for n, item in enumerate(self.get(name, list) or ())]

    def blocks(self, name: str) -> list["Node"]:
        """Content, where a string stands for one text block."""
        if isinstance(text := self.raw(name), str):
            return [Node({"type": "text", "text": text}, self.at(name))]
        return self.children(name)

    def refuse(self, *names: str) -> None:
        """Raises `ApiError` if one of these is set. Dropping it would change the answer."""
        for name in names:
            if self.raw(name):
                raise untranslatable(self.at(name), f"'{name}'")

    def unknown(self, what: str) -> ApiError:
        return untranslatable(self.path, f"{what} of type {quoted(self.text('type'))}")

    def wrong(self, name: str, expected: str) -> ApiError:
        return invalid(self.at(name), f"'{self.at(name)}' must be {expected}.")

    def unread(self) -> list[str]:
        """The paths of the members that nothing has read, which are thus dropped."""
        names = (name for name, value in self.value.items() if value is not None)
        return [self.at(name) for name in names if name not in self._read]
