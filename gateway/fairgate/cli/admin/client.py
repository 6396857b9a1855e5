"""Calls operations, and reads their answers and pages. Any other shape raises a `Failure`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import msgspec

from fairgate.cli.failures import Exit, Failure
from fairgate.cli.output import Number, Record
from fairgate.wire.admin.operation import Operation

if TYPE_CHECKING:
    from fairgate.cli.admin.exchange import Connection, Fields

MAX_PAGES = 10_000

T = TypeVar("T")

_WHOLE_SECRET = re.compile(r"fga?-[\w-]{43}")


class Client:
    """Talks to one gateway. Paths start after /admin. A None is not sent."""

    def __init__(self, connection: Connection) -> None:
        self.url = connection.target.url
        self._connection = connection

    def call(
        self, method: str, path: str, body: Fields | None = None, /, **query: object
    ) -> Record:
        return self.decode(self._connection.fetch(method, path, body, query), Record)

    def download(self, path: str, /, **query: object) -> bytes:
        return self._connection.fetch("GET", path, None, query)

    def decode(self, body: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.Decoder(kind, float_hook=Number).decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self._connection.target.not_understood() from None

    def pages(self, path: str, /, **query: object) -> Iterator[Record]:
        after, visited = None, set()
        for _ in range(MAX_PAGES):
            page = self.call("GET", path, None, after=after, **query)
            after = page.pop("next", None)
            yield page
            if after is None:
                return
            if str(after) in visited:
                break
            visited.add(str(after))
        raise Failure(f"The listing from {self.url} does not end.")

    def records(self, answer: Record, name: str) -> list[Record]:
        found: list[Record] = self.field(answer, name, list)
        if not all(isinstance(each, dict) for each in found):
            raise self._connection.target.not_understood()
        return found

    def field(self, answer: Record, name: str, kind: type[T]) -> T:
        if not isinstance(found := answer.get(name), kind):
            raise self._connection.target.not_understood()
        return found


@dataclass(frozen=True)
class Call:
    """An operation with the inputs that the command line gave, by their names in the API."""

    admin: Client
    operation: Operation
    given: dict[str, Any]

    @property
    def path(self) -> str:
        parts = {name: _path_part(self.given[name]) for name in self.operation.parts}
        return self.operation.path.removeprefix("/admin").format(**parts)

    @property
    def fields(self) -> dict[str, Any]:
        """Returns the body's fields or the query's parameters."""
        fields = {name: v for name, v in self.given.items() if name not in self.operation.parts}
        for name, value in fields.items():
            if self.operation.query and _WHOLE_SECRET.fullmatch(str(value)):
                message = f"'{name}' is a secret, which must stay out of URLs. Give its id."
                raise Failure(message, Exit.USAGE)
        return fields

    def send(self) -> Record:
        if self.operation.body:
            return self.admin.call(self.operation.method, self.path, self.fields)
        return self.admin.call(self.operation.method, self.path, None, **self.fields)

    def pages(self) -> Iterator[Record]:
        return self.admin.pages(self.path, **self.fields)

    def listing(self, name: str) -> list[Record]:
        """Returns the answer's list of this name, which for a GET spans all its pages."""
        pages = self.pages() if self.operation.method == "GET" else [self.send()]
        return [each for page in pages for each in self.admin.records(page, name)]

    def new_secret(self, name: str) -> Record:
        """Returns an answer that is sure to have an `id`, and a secret under `name`."""
        answer = self.send()
        for field in ("id", name):
            self.admin.field(answer, field, str)
        return answer

    def fill_in(self, sentence: str, **more: str) -> str:
        """Puts the inputs into a sentence's braces."""
        texts = {n: ", ".join(v) if isinstance(v, tuple) else v for n, v in self.given.items()}
        return sentence.format_map(texts | more)


def _path_part(name: str) -> str:
    """No part may lead to another route: disabling the project ".." would disable its team."""
    if name in ("", ".", ".."):
        raise Failure(f"'{name}' is not a name.", Exit.USAGE)
    return quote(name, safe="", errors="surrogateescape")
