"""Spans, as a few numbers and a dictionary each. OpenTelemetry sees them only on their way out.

A span that is not sampled takes every call and does nothing, so callers need not ask. Names and
attributes are metadata: never a text of a client's, a model's or a tool's, nor an error's message.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from random import getrandbits
from time import monotonic, time
from typing import Literal

# A guarded stream calls its sidecar ten times a second, for as long as it lasts.
MAX_CHILDREN = 100

Kind = Literal["internal", "server", "client"]
Attributes = Mapping[str, str | bool | int | float | Sequence[str] | None]

_PARENT = re.compile(r"(?!ff)([0-9a-f]{2})-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")
_STATE = re.compile(r"[ -~]{1,512}")


class Context:
    """A place in a trace, as W3C Trace Context carries it. As a span, it records nothing."""

    __slots__ = ("id", "sampled", "state", "trace_id")

    def __init__(self, trace_id: int, span_id: int, sampled: bool, state: str = "") -> None:
        self.trace_id = trace_id
        self.id = span_id
        self.sampled = sampled
        self.state = state

    def headers(self) -> dict[str, str]:
        if not self.trace_id:
            return {}
        headers = {"traceparent": f"00-{self.trace_id:032x}-{self.id:016x}-0{self.sampled:d}"}
        return headers | {"tracestate": self.state} if self.state else headers

    def header_lines(self) -> str:
        return "".join([f"{name}: {value}\r\n" for name, value in self.headers().items()])

    def child(self, name: str, kind: Kind = "internal", start: float | None = None) -> "Context":
        return self

    def set(self, attributes: Attributes) -> None:
        pass

    def event(self, name: str, attributes: Attributes) -> None:
        pass

    def fail(self, code: str) -> None:
        pass

    def end(self, at: float | None = None) -> None:
        pass


UNTRACED = Context(0, 0, sampled=False)
current: ContextVar[Context] = ContextVar("span", default=UNTRACED)


class Span(Context):
    """Times are `monotonic()`'s, and `epoch` turns them into the wall clock's."""

    __slots__ = (
        "_children",
        "_export",
        "attributes",
        "ended_at",
        "epoch",
        "events",
        "failed",
        "kind",
        "name",
        "parent_id",
        "started_at",
    )

    def __init__(
        self,
        name: str,
        kind: Kind,
        parent: Context,
        export: Callable[["Span"], None],
        start: float | None = None,
    ) -> None:
        super().__init__(parent.trace_id, getrandbits(64) or 1, True, parent.state)
        self.name = name
        self.kind = kind
        self.parent_id = parent.id
        self.epoch: float = parent.epoch if isinstance(parent, Span) else time() - monotonic()
        self.started_at = start or monotonic()
        self.ended_at = 0.0
        self.attributes: Attributes = {}
        self.events: list[tuple[str, float, Attributes]] = []
        self.failed = False
        self._children = 0
        self._export = export

    def headers(self) -> dict[str, str]:
        # A task that a request began can outlive it, and then belongs to no trace.
        return {} if self.ended_at else super().headers()

    def child(self, name: str, kind: Kind = "internal", start: float | None = None) -> Context:
        self._children += 1
        if self._children > MAX_CHILDREN:
            self.set({"fairgate.spans_omitted": self._children - MAX_CHILDREN})
            return UNTRACED
        return Span(name, kind, self, self._export, start)

    def set(self, attributes: Attributes) -> None:
        # A new dictionary, since the exporter's thread may be reading the old one.
        self.attributes = {**self.attributes, **attributes}

    def event(self, name: str, attributes: Attributes) -> None:
        if len(self.events) < MAX_CHILDREN:
            self.events.append((name, monotonic(), attributes))

    def fail(self, code: str) -> None:
        self.failed = True
        self.set({"error.type": code})

    def end(self, at: float | None = None) -> None:
        if not self.ended_at:
            self.ended_at = at or monotonic()
            self._export(self)


@contextmanager
def within(span: Context) -> Iterator[Context]:
    """The span is `current` for the block, and ends with it."""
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
    """Of a server span, which a client's own mistake does not mark as failed."""
    span.set({"http.response.status_code": status, "fairgate.error.code": code})
    if status >= 500:
        span.fail(code or str(status))


def read_context(parents: Sequence[str], states: Sequence[str]) -> Context | None:
    """From the values of `traceparent` and `tracestate`. None unless they name a span."""
    found = _PARENT.fullmatch(parents[0].strip(" \t")) if len(parents) == 1 else None
    if found is None:
        return None
    version, more = found[1], found[5]  # only a later version may have more fields
    trace_id, span_id, flags = (int(part, 16) for part in found.group(2, 3, 4))
    if not (trace_id and span_id) or (more and version == "00"):
        return None
    state = ",".join(states).strip(" \t")
    return Context(trace_id, span_id, bool(flags & 1), state if _STATE.fullmatch(state) else "")
