"""Sampled spans, which OpenTelemetry's SDK records and a thread of its own exports.

Importing this module loads the SDK, so `Tracer` does that only once there is a `tracing` block.
No request waits for the collector: trouble with it loses spans, and is logged and counted.
"""

import asyncio
import logging
import socket
import threading
from collections.abc import Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace import Span as SdkSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from fairgate.infra.config.schema.services import Tracing
from fairgate.infra.config.secrets import SecretError, read_secret
from fairgate.infra.telemetry.metrics import Labels
from fairgate.infra.telemetry.traces import UNTRACED, Attributes, Context, Kind

if TYPE_CHECKING:
    from fairgate.infra.telemetry.otlp import Collector

# For children, and for events. A guarded stream calls its sidecar ten times a second.
MAX_CHILDREN = 100
MAX_SPANS = 8192
BATCH_SPANS = 512
PAUSE_SECONDS = 0.25
CLOSE_SECONDS = 2.0

log = logging.getLogger("fairgate")


class Span(Context):
    """One of the SDK's spans behind our interface.

    It is left alone once it has ended, since the SDK logs a warning for each late call.
    """

    __slots__ = ("_children", "_events", "_span", "_tracer")

    def __init__(self, tracer: trace.Tracer, span: trace.Span, state: str) -> None:
        assert isinstance(span, SdkSpan)
        ids = span.get_span_context()
        super().__init__(ids.trace_id, ids.span_id, True, state)
        self._tracer = tracer
        self._span = span
        self._children = self._events = 0

    def headers(self) -> dict[str, str]:
        # A task that a request began can outlive it, and then belongs to no trace.
        return super().headers() if self._span.is_recording() else {}

    def child(self, name: str, kind: Kind = "internal", *, backdated: bool = False) -> Context:
        self._children += 1
        if self._children > MAX_CHILDREN:
            self.set({"fairgate.spans_omitted": self._children - MAX_CHILDREN})
            return UNTRACED
        span = self._tracer.start_span(
            name,
            trace.set_span_in_context(self._span),
            trace.SpanKind[kind.upper()],
            start_time=self._span.start_time if backdated else None,
        )
        return Span(self._tracer, span, self.state)

    def set(self, attributes: Attributes) -> None:
        if self._span.is_recording():
            self._span.set_attributes(_known(attributes))

    def has(self, attribute: str) -> bool:
        return attribute in (self._span.attributes or ())

    def event(self, name: str, attributes: Attributes) -> None:
        self._events += 1
        if self._events <= MAX_CHILDREN and self._span.is_recording():
            self._span.add_event(name, _known(attributes))

    def fail(self, code: str) -> None:
        if self._span.is_recording():
            self._span.set_status(trace.StatusCode.ERROR)
            self._span.set_attribute("error.type", code)

    def end(self) -> None:
        if self._span.is_recording():
            self._span.end()


def _known(attributes: Attributes) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value not in (None, "")}


class Recorder:
    """The SDK, set up for one process. It adds to `counts` by the outcome of each span."""

    def __init__(self, service: str, settings: Tracing, counts: dict[Labels, float]) -> None:
        self._exporter = _Exporter(settings, counts)
        resource = Resource(
            {
                "service.name": service,
                "service.version": version("fairgate"),
                "service.instance.id": str(uuid4()),
                "host.name": socket.gethostname(),
            }
        )
        # `Tracer` has sampled already, so that the SDK sees no request that is not.
        self._provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False)
        self._provider.add_span_processor(_Queue(self._exporter))
        self._tracer = self._provider.get_tracer("fairgate", version("fairgate"))

    def send_to(self, settings: Tracing) -> None:
        self._exporter.settings = settings

    def begin(self, name: str, parent: Context) -> Span:
        """Starts a server span. Under a `parent` without ids, it is the root of a new trace."""
        remote = trace.SpanContext(parent.trace_id, parent.id, is_remote=True)
        context = trace.set_span_in_context(trace.NonRecordingSpan(remote))
        span = self._tracer.start_span(name, context, trace.SpanKind.SERVER)
        return Span(self._tracer, span, parent.state)

    async def close(self) -> None:
        # The SDK would wait 30 s for a collector that hangs. A daemon can be left behind.
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        await asyncio.to_thread(closing.join, CLOSE_SECONDS)


class _Queue(BatchSpanProcessor):
    """Drops and counts new spans when it is full. The SDK would drop old ones, uncounted."""

    def __init__(self, exporter: "_Exporter") -> None:
        super().__init__(exporter, MAX_SPANS, 1000 * PAUSE_SECONDS, BATCH_SPANS)
        self._sink = exporter
        self._queued = 0

    def on_end(self, span: ReadableSpan) -> None:
        if self._queued - self._sink.taken < MAX_SPANS:
            self._queued += 1
            super().on_end(span)
        else:
            self._sink.counts[("dropped",)] += 1


class _Exporter(SpanExporter):
    """Sends batches to the collector that the settings now name, and counts what became of them."""

    def __init__(self, settings: Tracing, counts: dict[Labels, float]) -> None:
        self.settings = settings
        self.taken = 0  # from the queue. Only the exporting thread writes it
        self.counts = counts
        # All at once: the thread must not add a key while a scrape reads them.
        self.counts.update({(outcome,): 0 for outcome in ("sent", "failed", "dropped")})
        self._collector: Collector | None = None
        self._failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.taken += len(spans)
        try:
            self._connect().send(spans)
        except Exception as error:
            if not self._failing:
                log.warning("spans are being lost, as they cannot be exported: %s", error)
            self._failing = True
        else:
            if self._failing:
                log.info("spans are exported again")
            self._failing = False
        self.counts[("failed" if self._failing else "sent",)] += len(spans)
        return SpanExportResult.FAILURE if self._failing else SpanExportResult.SUCCESS

    def shutdown(self) -> None:
        if self._collector is not None:
            self._collector.close()

    def _connect(self) -> "Collector":
        """Connects anew after a reload, which may have replaced `ca_file`, and for a new token."""
        from fairgate.infra.telemetry.otlp import Collector

        settings, old = self.settings, self._collector
        kept = old if old and old.settings is settings else None
        try:
            token = read_secret(settings.token_file) if settings.token_file else None
        except SecretError:
            if kept is None:
                raise
            return kept
        if kept and kept.token == token:
            return kept
        self._collector = Collector(settings, token)
        if old is not None:
            old.close()
        return self._collector
