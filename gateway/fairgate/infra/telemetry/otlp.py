"""Sends spans to a collector with OpenTelemetry's OTLP exporters. Everything here blocks."""

import logging
import os
import ssl
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import requests
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from fairgate.infra.config.checks.services import collector_url
from fairgate.infra.config.schema.services import Tracing

TIMEOUT_SECONDS = 10.0  # for a batch, with its retries
MAX_ANSWER_BYTES = 64 * 1024


class _FirstWarning(logging.Handler):
    """Keeps the first reason for a failure, which the exporters only log, once for each retry."""

    first = ""

    def emit(self, record: logging.LogRecord) -> None:
        self.first = self.first or record.getMessage()[:500]


_warnings = _FirstWarning(logging.WARNING)
logging.getLogger("opentelemetry.exporter").addHandler(_warnings)
logging.getLogger("opentelemetry.exporter").propagate = False


class _Batch(list[ReadableSpan]):
    def __iter__(self) -> Iterator[ReadableSpan]:
        """Lets go of the GIL at each span: the event loop would wait 5 ms for it, at every turn."""
        for span in super().__iter__():
            time.sleep(0)
            yield span


class Collector:
    """A connection to a collector, over HTTP or gRPC."""

    def __init__(self, settings: Tracing, token: str | None) -> None:
        self.settings = settings
        self.token = token
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("the token must be one line of printable ASCII")
        headers = {"authorization": f"Bearer {token}"} if token else {}
        authorities = settings.ca_file or ssl.get_default_verify_paths().cafile
        connect = _grpc if settings.protocol == "grpc" else _http
        self._exporter = connect(collector_url(settings), headers, authorities)

    def send(self, spans: Sequence[ReadableSpan]) -> None:
        _warnings.first = ""
        if self._exporter.export(_Batch(spans)) != SpanExportResult.SUCCESS:
            raise ConnectionError(_warnings.first)

    def close(self) -> None:
        self._exporter.shutdown()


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
    """Closes the answer after reading a bounded part of it."""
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
