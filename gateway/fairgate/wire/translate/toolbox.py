"""A request's tools under names that every provider takes, and the way back to the client's."""

import re
from collections.abc import Collection, Iterator
from typing import Literal

from msgspec import Struct

from fairgate.wire.errors import invalid, quoted
from fairgate.wire.json import Object
from fairgate.wire.translate.seals import digest

_VALID = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_INVALID = re.compile(r"[^A-Za-z0-9_-]")


class Tool(Struct):
    name: str
    description: str = ""
    schema: Object | None = None
    strict: bool | None = None
    namespace: str = ""
    form: Literal["function", "custom", "search"] = "function"

    def parameters(self) -> Object:
        return {"type": "object", "properties": {}} | (self.schema or {})


class Toolbox:
    def __init__(self) -> None:
        self._aliases: dict[tuple[str, str], str] = {}
        self._known: dict[str, Tool] = {}  # those in the history too
        self.offered: dict[str, Tool] = {}

    def __iter__(self) -> Iterator[tuple[str, Tool]]:
        return iter(self.offered.items())

    def __bool__(self) -> bool:
        return bool(self.offered)

    def add(self, tool: Tool) -> None:
        alias = self.alias(tool.name, tool.namespace)
        self.offered[alias] = self._known[alias] = tool

    def alias(self, name: str, namespace: str = "") -> str:
        if (alias := self._aliases.get((namespace, name))) is None:
            alias = f"{namespace.removesuffix('__')}__{name}" if namespace else name
            while alias in self._known or not _VALID.fullmatch(alias):
                # The end of a long name says more than its start.
                stem = _INVALID.sub("_", alias[-54:])
                stem = stem if _VALID.fullmatch(stem) else f"_{stem}"
                alias = f"{stem}_{digest(f'{namespace} {alias}', 8)}"
            self._aliases[namespace, name] = alias
            self._known[alias] = Tool(name, namespace=namespace)
        return alias

    def chosen(self, name: str, namespace: str = "") -> str:
        """The alias of a tool that `tool_choice` names."""
        if (alias := self._aliases.get((namespace, name), "")) in self.offered:
            return alias
        matches = [alias for alias, tool in self if tool.name == name]
        if len(matches) != 1:
            message = f"'tool_choice' names {quoted(name)}, which is not one of 'tools'."
            raise invalid("tool_choice", message)
        return matches[0]

    def keep(self, aliases: Collection[str | None]) -> None:
        self.offered = {alias: tool for alias, tool in self if alias in aliases}

    def find(self, alias: str) -> Tool:
        """A name that the model made up is the client's to refuse."""
        return self._known.get(alias) or Tool(alias)
