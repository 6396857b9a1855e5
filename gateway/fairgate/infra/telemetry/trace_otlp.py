"""OTLP over HTTP or gRPC, with OpenTelemetry's exporters. Everything here blocks."""

import logging
import os
import socket
import ssl
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any
from uuid import uuid4

import requests
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode

from fairgate.infra.config.checks.services import collector_url
from fairgate.infra.config.schema.services import Tracing
from fairgate.infra.telemetry.traces import Attributes, Span

TIMEOUT_SECONDS = 10.0  # for a batch, with its retries
MAX_ANSWER_BYTES = 64 * 1024

_SCOPE = InstrumentationScope("fairgate", version("fairgate"))
_INSTANCE = str(uuid4())


class _Complaints(logging.Handler):
    """The exporters say why they failed only in their log, and again for every retry."""

    first = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.first = self.first or record.getMessage()[:500]


_complaints = _Complaints(logging.WARNING)
logging.getLogger("opentelemetry.exporter").addHandler(_complaints)
logging.getLogger("opentelemetry.exporter").propagate = False


class _Batch(list[ReadableSpan]):
    def __iter__(self) -> Iterator[ReadableSpan]:
        """Lets go of the GIL at each span: the event loop would wait 5 ms for it, at every turn."""
        for span in super().__iter__():
            time.sleep(0)
            yield span


class Collector:
    def __init__(self, service: str, settings: Tracing, token: str | None) -> None:
        self.settings = settings
        self.token = token
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("the token must be one line of printable ASCII")
        headers = {"authorization": f"Bearer {token}"} if token else {}
        authorities = settings.ca_file or ssl.get_default_verify_paths().cafile
        connect = _grpc if settings.protocol == "grpc" else _http
        self._exporter = connect(collector_url(settings), headers, authorities)
        self._resource = Resource(
            {
                "service.name": service,
                "service.version": version("fairgate"),
                "service.instance.id": _INSTANCE,
                "host.name": socket.gethostname(),
            }
        )

    def send(self, spans: list[Span]) -> None:
        _complaints.first = ""
        if self._exporter.export(_Batch(map(self._readable, spans))) != SpanExportResult.SUCCESS:
            raise ConnectionError(_complaints.first)

    def close(self) -> None:
        self._exporter.shutdown()

    def _readable(self, span: Span) -> ReadableSpan:
        def nanoseconds(moment: float) -> int:
            return int(span.epoch * 1e9) + int(moment * 1e9)

        is_entry = span.kind == "server"
        return ReadableSpan(
            span.name,
            SpanContext(span.trace_id, span.id, is_remote=False),
            SpanContext(span.trace_id, span.parent_id, is_entry) if span.parent_id else None,
            self._resource,
            _known(span.attributes),
            [Event(name, _known(more), nanoseconds(at)) for name, at, more in span.events],
            kind=SpanKind[span.kind.upper()],
            status=Status(StatusCode.ERROR if span.failed else StatusCode.UNSET),
            start_time=nanoseconds(span.started_at),
            end_time=nanoseconds(span.ended_at),
            instrumentation_scope=_SCOPE,
        )


def _known(attributes: Attributes) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value not in (None, "")}


def _http(url: str, headers: dict[str, str], authorities: Path | str | None) -> SpanExporter:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    session = requests.Session()
    session.trust_env = False  # proxies, .netrc and CA bundles
    session.stream = True
    session.hooks["response"].append(_finish_answer)
    return OTLPSpanExporter(
        url,
        certificate_file=str(authorities) if authorities else None,
        headers=headers,
        timeout=TIMEOUT_SECONDS,
        session=session,
    )


def _finish_answer(answer: requests.Response, **_: object) -> None:
    with answer:
        answer.raw.read(MAX_ANSWER_BYTES, decode_content=False)
    if 300 <= answer.status_code < 400:  # the exporter would take it for a success
        raise ValueError("the collector answered with a redirect, which is never followed")


def _grpc(url: str, headers: dict[str, str], authorities: Path | str | None) -> SpanExporter:
    # Its C core would write to standard error past our log, and hold up the start of a sidecar.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    import grpc  # type: ignore[import-untyped]
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    scheme, _, address = url.partition("://")
    roots = Path(authorities).read_bytes() if authorities else None
    no_proxy: Any = (("grpc.enable_http_proxy", 0),)
    return OTLPSpanExporter(
        f"dns:///{address}",
        insecure=scheme == "http",
        credentials=grpc.ssl_channel_credentials(roots),
        headers=headers,
        timeout=TIMEOUT_SECONDS,
        channel_options=no_proxy,
    )
