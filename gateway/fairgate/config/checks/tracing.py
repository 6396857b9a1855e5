"""Rules for the `tracing` block."""

from importlib.util import find_spec
from urllib.parse import urlsplit

from fairgate.config.extras import how_to_install
from fairgate.config.findings import Findings
from fairgate.config.schema import Config
from fairgate.config.schema.tracing import Tracing
from fairgate.config.values import is_confidential, is_host, is_port, parse_url, split_port

_PATH = "/v1/traces"


def collector_url(tracing: Tracing) -> str:
    """Its scheme says whether TLS is used, for gRPC too. Raises `ValueError`."""
    if tracing.protocol == "grpc":
        host, port = split_port(tracing.endpoint)
        if not (is_host(host) and port and is_port(port) and int(port)):
            raise ValueError('with gRPC it is host:port, like "otel.example.org:4317"')
        return f"{'http' if tracing.insecure else 'https'}://{tracing.endpoint}"
    url = urlsplit(parse_url(tracing.endpoint))
    if url.query:
        raise ValueError("the URL must not have a query")
    return url._replace(path=url.path.rstrip("/").removesuffix(_PATH) + _PATH).geturl()


def check_tracing(config: Config, findings: Findings) -> None:
    tracing = config.tracing
    if tracing is None or not findings.sure(tracing, "endpoint", "protocol", "insecure"):
        return
    try:
        url = collector_url(tracing)
    except ValueError as error:
        return findings.error(tracing, "endpoint", f"endpoint: {error}")
    if url.startswith("https:"):
        return
    if not tracing.insecure:
        findings.error(tracing, "endpoint", "endpoint: use https, or set insecure = true")
    elif tracing.ca_file:
        findings.error(tracing, "ca_file", "ca_file is for a collector that is reached with TLS")
    elif tracing.token_file and not is_confidential(url):
        findings.warn(tracing, "token_file", "token_file: without TLS, the token travels in clear")


def check_grpc_extra(config: Config, findings: Findings) -> None:
    # Only the exporter's parent packages are imported, and they are empty.
    tracing, module = config.tracing, "opentelemetry.exporter.otlp.proto.grpc"
    if tracing and tracing.protocol == "grpc" and not find_spec(module):
        findings.error(tracing, "protocol", f"gRPC needs {how_to_install('grpc')}")
