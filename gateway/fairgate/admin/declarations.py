"""What a route takes and gives, read from its handler's signature."""

import inspect
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, get_type_hints

from msgspec import Struct
from sanic import HTTPResponse

from fairgate.tenancy.access import Permission

Handler = Callable[..., Awaitable[object]]

_PART = re.compile(r"\{(\w+)\}")


class NoQuery(Struct, frozen=True):
    pass


@dataclass(frozen=True)
class Document:
    """An answer over HTTP: the shape of its JSON, and its other types.

    `render` makes it from what the handler returns. Without one, that is encoded as JSON.
    """

    json: type | None
    others: tuple[str, ...] = ()
    render: Callable[[Any], Awaitable[HTTPResponse]] | None = None


@dataclass(frozen=True)
class Route:
    method: str
    path: str  # with {parts}
    needs: Permission
    scoped: bool
    status: int
    handler: Handler
    body: type[Struct] | None
    query: type[Struct]
    answer: Document
    audited: bool

    @property
    def parts(self) -> list[str]:
        return _PART.findall(self.path)

    @property
    def sanic_path(self) -> str:
        return _PART.sub(r"<\1>", self.path)

    @property
    def description(self) -> str:
        return inspect.getdoc(self.handler) or ""


def declare(
    line: str,
    needs: Permission,
    scoped: bool,
    status: int,
    answer: Document | None,
    audited: bool | None,
    handler: Handler,
) -> Route:
    method, path = line.split()
    hints: dict[str, Any] = get_type_hints(handler)
    body, query = hints.get("body"), hints.get("query", NoQuery)
    if body is not None and not body.__struct_config__.forbid_unknown_fields:
        raise TypeError(f"the body of {line} must forbid unknown fields")
    answer = answer or Document(hints["return"])
    audited = method != "GET" if audited is None else audited
    return Route(method, path, needs, scoped, status, handler, body, query, answer, audited)
