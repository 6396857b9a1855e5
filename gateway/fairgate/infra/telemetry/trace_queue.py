"""Ended spans wait here for a thread that sends them, so that no request waits for a collector."""

import asyncio
import logging
import os
import threading
from collections import deque
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from fairgate.infra.config.schema.services import Tracing
from fairgate.infra.config.secrets import SecretError, read_secret
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.infra.telemetry.traces import Span

if TYPE_CHECKING:
    from fairgate.infra.telemetry.trace_otlp import Collector

MAX_SPANS = 8192
BATCH_SPANS = 512
PAUSE_SECONDS = 0.25
CLOSE_SECONDS = 2.0

log = logging.getLogger("fairgate")


class SpanQueue:
    _settings: Tracing

    def __init__(self, service: str, metrics: Metrics) -> None:
        self._service = service
        self._spans: deque[Span] = deque()
        self._counts = metrics.counter("trace_spans_total", "Spans, by their fate.", "outcome")
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._collector: Collector | None = None
        self._failing = False

    def send_to(self, settings: Tracing) -> None:
        self._settings = settings
        if self._thread is None:
            # All at once: the thread must not add a key while a scrape reads them.
            self._counts.update({(outcome,): 0 for outcome in ("sent", "failed", "dropped")})
            # A daemon, so that a collector which never answers cannot keep the process.
            self._thread = threading.Thread(target=self._run, name="traces", daemon=True)
            self._thread.start()

    def put(self, span: Span) -> None:
        if len(self._spans) < MAX_SPANS:
            self._spans.append(span)
        else:
            self._counts[("dropped",)] += 1

    async def close(self) -> None:
        self._closing.set()
        if self._thread is not None:
            await asyncio.to_thread(self._thread.join, CLOSE_SECONDS)

    def _run(self) -> None:
        with suppress(Exception):  # the first batch reports it
            self._connect()
        closing = False
        while not closing:
            closing = self._closing.wait(PAUSE_SECONDS)
            # Whatever ends meanwhile waits for the next round, or batches would be tiny.
            for left in range(len(self._spans), 0, -BATCH_SPANS):
                self._send([self._spans.popleft() for _ in range(min(left, BATCH_SPANS))])
        if self._collector is not None:
            self._collector.close()

    def _send(self, batch: list[Span]) -> None:
        try:
            self._connect().send(batch)
        except Exception as error:  # no fault may end the thread
            if not self._failing:
                log.warning("spans are being lost, as they cannot be exported: %s", error)
            self._failing = True
        else:
            if self._failing:
                log.info("spans are exported again")
            self._failing = False
        self._counts[("failed" if self._failing else "sent",)] += len(batch)

    def _connect(self) -> "Collector":
        """Anew after each reload, which may have replaced `ca_file`, and for each new token."""
        _forget_environment()
        from fairgate.infra.telemetry.trace_otlp import Collector

        settings, old = self._settings, self._collector
        kept = old if old and old.settings is settings else None
        try:
            token = read_secret(settings.token_file) if settings.token_file else None
        except SecretError:
            if kept is None:
                raise
            return kept
        if kept and kept.token == token:
            return kept
        self._collector = Collector(self._service, settings, token)
        if old is not None:
            old.close()
        return self._collector


@cache
def _forget_environment() -> None:
    """OpenTelemetry reads some of its variables on import, and no argument overrides others."""
    from opentelemetry import environment_variables as api
    from opentelemetry.sdk import environment_variables as sdk

    for name in (each.lstrip("_") for each in (*dir(api), *dir(sdk))):
        if name.startswith("OTEL_"):
            os.environ.pop(name, None)
