"""Decides which requests are traced, and starts their server spans."""

import os
from random import getrandbits, random
from typing import TYPE_CHECKING

from sanic import Request

from fairgate.infra.config.schema.services import Tracing
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.infra.telemetry.traces import UNTRACED, Context, read_context
from fairgate.wire.errors import serving_id

if TYPE_CHECKING:
    from fairgate.infra.telemetry.spans import Recorder


_NEW_TRACE = Context(0, 0, sampled=True)


class Tracer:
    """A process's tracing. Until it is given a `tracing` block, the SDK is not imported."""

    def __init__(self, service: str, metrics: Metrics) -> None:
        self._service = service
        self._settings: Tracing | None = None
        self._counts = metrics.counter("trace_spans_total", "Spans, by their fate.", "outcome")
        self._recorder: Recorder | None = None

    def configure(self, settings: Tracing | None) -> None:
        """Applies the block, or turns tracing off. A bad collector does not make it fail."""
        self._settings = settings
        if settings is None:
            return
        if self._recorder is None:
            _forget_environment()
            from fairgate.infra.telemetry.spans import Recorder

            self._recorder = Recorder(self._service, settings, self._counts)
        self._recorder.send_to(settings)

    async def close(self) -> None:
        if self._recorder is not None:
            await self._recorder.close()

    def begin(self, request: Request) -> Context:
        """Starts the server span of a client's request."""
        if (settings := self._settings) is None:
            return UNTRACED
        parent = _context_of(request) if settings.trust_client_context else None
        if parent is not None:
            return self._serve(request, parent)
        if random() < settings.sample_ratio:
            return self._serve(request, _NEW_TRACE)
        # An engine is told of a trace that is not sampled too, or it would begin its own.
        return Context(getrandbits(128) or 1, getrandbits(64) or 1, sampled=False)

    def join(self, request: Request) -> Context:
        """Starts the server span of a call from another of our processes, if that one sampled."""
        parent = _context_of(request) if self._settings else None
        return self._serve(request, parent) if parent else UNTRACED

    def _serve(self, request: Request, parent: Context) -> Context:
        if not parent.sampled or self._recorder is None:
            return parent
        route = request.uri_template
        span = self._recorder.begin(f"{self._service} {route}", parent)
        span.set(
            {
                "http.request.method": request.method,
                "http.route": route,
                "fairgate.request_id": serving_id(),
            }
        )
        return span


def _context_of(request: Request) -> Context | None:
    headers = request.headers
    return read_context(headers.getall("traceparent", []), headers.getall("tracestate", []))


def _forget_environment() -> None:
    """Removes OpenTelemetry's variables: it reads some on import, and others despite arguments."""
    from opentelemetry import environment_variables as api
    from opentelemetry.sdk import environment_variables as sdk

    for name in (each.lstrip("_") for each in (*dir(api), *dir(sdk))):
        if name.startswith("OTEL_"):
            os.environ.pop(name, None)
