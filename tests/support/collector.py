"""An OTLP collector on loopback, which decodes what the real exporters send."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as service
from opentelemetry.proto.trace.v1.trace_pb2 import Span as Encoded
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.support.receivers import HttpReceiver, answer
from tests.support.waiting import until


@dataclass
class Span:
    service: str
    name: str
    kind: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    failed: bool
    attributes: dict
    events: list


class Trace(list):
    @property
    def root(self):
        (root,) = [span for span in self if span.parent not in {each.id for each in self}]
        return root

    def named(self, name):
        return [span for span in self if span.name == name]

    def outline(self, span=None, depth=0):
        """Names in order of their start, indented under their parents."""
        span = span or self.root
        below = [self.outline(each, depth + 1) for each in self if each.parent == span.id]
        return "\n".join(["  " * depth + span.name, *below])


def _value(value):
    plain = getattr(value, value.WhichOneof("value"))
    return [_value(each) for each in plain.values] if value.HasField("array_value") else plain


def _attributes(holder):
    return {each.key: _value(each.value) for each in holder.attributes}


def _spans(body):
    for group in service.ExportTraceServiceRequest.FromString(body).resource_spans:
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield Span(
                _attributes(group.resource)["service.name"],
                span.name,
                Encoded.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_").lower(),
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.status.code == Status.STATUS_CODE_ERROR,
                _attributes(span),
                [(event.name, _attributes(event)) for event in span.events],
            )


class Collector:
    def exports(self):
        """The headers and the body of each."""
        raise NotImplementedError

    def spans(self):
        spans = [span for _, body in self.exports() for span in _spans(body)]
        return sorted(spans, key=lambda span: (span.start, -span.end))

    def trace_of(self, response):
        """Once every call to a sidecar has the sidecar's span under it."""
        wanted = response.headers["x-request-id"]

        def whole():
            spans = self.spans()
            ids = {
                span.trace
                for span in spans
                if span.service == "fairgate"
                and span.attributes.get("fairgate.request_id") == wanted
            }
            trace = Trace(span for span in spans if span.trace in ids)
            calls = [span for span in trace if span.name.startswith(("guardrail ", "execute_tool"))]
            return all(call.id in {span.parent for span in trace} for call in calls) and trace

        return until(whole, f"the trace of {wanted}")


class HttpCollector(Collector, HttpReceiver):
    def __init__(self, *answers, **options):
        super().__init__(*answers or [answer(200)], **options)

    def exports(self):
        return [
            ({name.lower(): value for name, value in each.headers.items()}, each.body)
            for each in list(self.requests)
            if (each.method, each.path) == ("POST", "/v1/traces")
        ]


class GrpcCollector(Collector):
    def __init__(self, certificate=None):
        """With TLS if it is given a certificate from `trustme`."""
        import grpc
        from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs

        self._exports = []
        self._server = grpc.server(ThreadPoolExecutor(2))
        stubs.add_TraceServiceServicer_to_server(self, self._server)
        if certificate:
            pair = certificate.private_key_pem.bytes(), certificate.cert_chain_pems[0].bytes()
            port = self._server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
        else:
            port = self._server.add_insecure_port("127.0.0.1:0")
        self.address = f"127.0.0.1:{port}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()

    def Export(self, request, context):  # noqa: N802
        self._exports.append((dict(context.invocation_metadata()), request.SerializeToString()))
        return service.ExportTraceServiceResponse()

    def exports(self):
        return list(self._exports)
