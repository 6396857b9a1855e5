"""A process's traces: which requests have one, and whose trace it is."""

from random import getrandbits, random

from sanic import Request

from fairgate.infra.config.schema.services import Tracing
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.infra.telemetry.trace_queue import SpanQueue
from fairgate.infra.telemetry.traces import UNTRACED, Context, Span, read_context
from fairgate.wire.errors import serving_id


class Tracer:
    def __init__(self, service: str, metrics: Metrics) -> None:
        self._service = service
        self._settings: Tracing | None = None
        self._queue = SpanQueue(service, metrics)

    def configure(self, settings: Tracing | None) -> None:
        """Never fails: trouble with the collector is logged and counted, and harms no request."""
        self._settings = settings
        if settings is not None:
            self._queue.send_to(settings)

    async def close(self) -> None:
        await self._queue.close()

    def begin(self, request: Request) -> Context:
        """The server span of a client's request."""
        if (settings := self._settings) is None:
            return UNTRACED
        parent = _context_of(request) if settings.trust_client_context else None
        if parent is None:
            sampled = random() < settings.sample_ratio
            # An engine is told of a trace that is not sampled too, or it would begin its own.
            parent = Context(getrandbits(128) or 1, 0 if sampled else getrandbits(64) or 1, sampled)
        return self._serve(request, parent)

    def join(self, request: Request) -> Context:
        """The server span of a call from another of our processes, which has decided for both."""
        parent = _context_of(request) if self._settings else None
        return self._serve(request, parent) if parent else UNTRACED

    def _serve(self, request: Request, parent: Context) -> Context:
        if not parent.sampled:
            return parent
        route = request.uri_template
        span = Span(f"{self._service} {route}", "server", parent, self._queue.put)
        span.set({"http.request.method": request.method, "http.route": route})
        span.set({"fairgate.request_id": serving_id()})
        return span


def _context_of(request: Request) -> Context | None:
    headers = request.headers
    return read_context(headers.getall("traceparent", []), headers.getall("tracestate", []))
