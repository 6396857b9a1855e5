"""What traced code uses: a span's interface, the current span, and W3C Trace Context.

A span that is not sampled takes every call and does nothing, so callers need not ask. This module
imports nothing of OpenTelemetry; sampled spans are in `spans.py`. Names and attributes are
metadata: never a text of a client's, a model's or a tool's, nor an error's message.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Kind = Literal["internal", "server", "client"]
Attributes = Mapping[str, str | bool | int | float | Sequence[str] | None]

_PARENT = re.compile(r"(?!ff)([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_STATE = re.compile(r"[ -~]{1,512}")


class Context:
    """A span's ids, as `traceparent` carries them. Used as a span, it records nothing."""

    __slots__ = ("id", "sampled", "state", "trace_id")

    def __init__(self, trace_id: int, span_id: int, sampled: bool, state: str = "") -> None:
        self.trace_id = trace_id
        self.id = span_id
        self.sampled = sampled
        self.state = state

    def headers(self) -> dict[str, str]:
        """The headers that make a call a child of this span."""
        if not self.trace_id:
            return {}
        headers = {"traceparent": f"00-{self.trace_id:032x}-{self.id:016x}-0{self.sampled:d}"}
        return headers | {"tracestate": self.state} if self.state else headers

    def header_lines(self) -> str:
        return "".join([f"{name}: {value}\r\n" for name, value in self.headers().items()])

    def child(self, name: str, kind: Kind = "internal", *, backdated: bool = False) -> "Context":
        """Starts a span under this one. A `backdated` one starts when this one did."""
        return self

    def set(self, attributes: Attributes) -> None:
        """Adds the attributes, apart from those that are None or an empty string."""

    def has(self, attribute: str) -> bool:
        return False

    def event(self, name: str, attributes: Attributes) -> None:
        """Notes something that happens now."""

    def fail(self, code: str) -> None:
        """Gives the span the error status, with `code` as its `error.type`."""

    def end(self) -> None:
        """Ends the span. Later changes to it, and a second end, are ignored."""


UNTRACED = Context(0, 0, sampled=False)
current: ContextVar[Context] = ContextVar("span", default=UNTRACED)


@contextmanager
def within(span: Context) -> Iterator[Context]:
    """Makes the span `current` for the block, and ends it afterwards."""
    token = current.set(span)
    try:
        yield span
    except Exception as error:
        code = getattr(error, "code", None)
        span.fail(code if isinstance(code, str) else type(error).__name__)
        raise
    finally:
        current.reset(token)
        span.end()


def record_caller(span: Context, org: str, team: str, key_id: str) -> None:
    span.set({"fairgate.org": org, "fairgate.team": team, "fairgate.key_id": key_id})


def record_status(span: Context, status: int, code: str | None = None) -> None:
    """Sets a server span's HTTP status. Only a 5xx marks the span as failed."""
    span.set({"http.response.status_code": status, "fairgate.error.code": code})
    if status >= 500:
        span.fail(code or str(status))


def read_context(parents: Sequence[str], states: Sequence[str]) -> Context | None:
    """Parses the values of `traceparent` and `tracestate`. None unless they name a span.

    OpenTelemetry's propagator is not used, since it logs a client's malformed `tracestate`.
    """
    found = _PARENT.fullmatch(parents[0].strip(" \t")) if len(parents) == 1 else None
    if found is None:
        return None
    version, more = found[1], found[5]  # only a later version may have more fields
    trace_id, span_id, flags = (int(part, 16) for part in found.group(2, 3, 4))
    if not (trace_id and span_id) or (more and version == "00"):
        return None
    state = ",".join(states).strip(" \t")
    return Context(trace_id, span_id, bool(flags & 1), state if _STATE.fullmatch(state) else "")
