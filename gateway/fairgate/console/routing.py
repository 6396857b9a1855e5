"""The table of pages."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import unquote

from sanic import HTTPResponse

from fairgate.wire.errors import ApiError

Handler = Callable[..., Awaitable[HTTPResponse]]
H = TypeVar("H", bound=Handler)


@dataclass(frozen=True)
class Page:
    method: str
    path: str
    pattern: re.Pattern[str]
    handler: Handler
    public: bool


PAGES: list[Page] = []


def page(line: str, *, public: bool = False) -> Callable[[H], H]:
    """Declares a page such as "GET /ui/keys/{key_id}". The first that matches is taken.

    The handler takes a `Visit` and the path's parts. A public one takes an `Arrival` instead.
    """
    method, path = line.split()
    pattern = re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+)", re.escape(path)))

    def register(handler: H) -> H:
        PAGES.append(Page(method, path, pattern, handler, public))
        return handler

    return register


def find_page(method: str, path: str) -> tuple[Page, dict[str, str]]:
    matches = [(each, found) for each in PAGES if (found := each.pattern.fullmatch(path))]
    for each, found in matches:
        if each.method == ("GET" if method == "HEAD" else method):
            return each, {name: unquote(text) for name, text in found.groupdict().items()}
    if matches:
        allow = ", ".join(sorted({each.method for each, _ in matches}))
        raise ApiError(405, "no_route", f"This page takes {allow}.", headers={"allow": allow})
    raise ApiError(404, "no_route", "There is no page at this address.")
