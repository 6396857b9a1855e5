"""The admin API's answers and pages. Whatever has another shape raises a `Failure`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

import msgspec

from fairgate.cli.failures import Failure
from fairgate.cli.output import Number, Record

if TYPE_CHECKING:
    from fairgate.cli.admin.exchange import Connection, Fields

MAX_PAGES = 10_000

T = TypeVar("T")


class Client:
    """Paths start after /admin; build them with `arguments.path`. A None is not sent."""

    def __init__(self, connection: Connection) -> None:
        self.url = connection.target.url
        self._connection = connection

    def call(self, method: str, path: str, body: Fields | None = None, **query: object) -> Record:
        return self.decode(self._connection.fetch(method, path, body, query), Record)

    def download(self, path: str, **query: object) -> bytes:
        return self._connection.fetch("GET", path, None, query)

    def decode(self, body: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.Decoder(kind, float_hook=Number).decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise self._connection.target.not_understood() from None

    def pages(self, path: str, **query: object) -> Iterator[Record]:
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

    def listing(self, path: str, name: str, **query: object) -> list[Record]:
        """What all pages hold under `name`."""
        return [each for page in self.pages(path, **query) for each in self.records(page, name)]

    def records(self, answer: Record, name: str) -> list[Record]:
        found: list[Record] = self.field(answer, name, list)
        if not all(isinstance(each, dict) for each in found):
            raise self._connection.target.not_understood()
        return found

    def field(self, answer: Record, name: str, kind: type[T]) -> T:
        if not isinstance(found := answer.get(name), kind):
            raise self._connection.target.not_understood()
        return found

    def new_secret(self, path: str, body: Fields, name: str) -> Record:
        """An answer that is sure to have an `id`, and a secret under `name`."""
        answer = self.call("POST", path, body)
        for field in ("id", name):
            self.field(answer, field, str)
        return answer
