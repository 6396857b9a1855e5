"""Trace context, and the limits on spans and on their queue."""

import threading

import pytest

from fairgate.infra.config.schema.services import Tracing
from fairgate.infra.telemetry import trace_queue
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.infra.telemetry.traces import MAX_CHILDREN, Context, Span, read_context
from tests.support.collector import HttpCollector
from tests.support.receivers import answer, private_tls
from tests.support.waiting import until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
VALID = f"00-{TRACE}-{PARENT}-01"


@pytest.mark.parametrize(
    "parents",
    [
        [],
        [VALID, VALID],
        [VALID.upper()],
        [f"{VALID}-more"],
        [f"{VALID}\n"],
        [f"ff{VALID[2:]}"],
        [VALID.replace(TRACE, "0" * 32)],
        [VALID.replace(PARENT, "0" * 16)],
    ],
)
def test_an_invalid_parent_is_ignored(parents):
    assert read_context(parents, ["a=1"]) is None


def test_what_is_passed_on_of_a_context():
    later = read_context([f"cc-{TRACE}-{PARENT}-09-more"], ["a=1", "b=2"])
    assert later.headers() == {"traceparent": VALID, "tracestate": "a=1,b=2"}
    for state in ("a=1\r\nx: y", "a=é", "a=" + "x" * 511):
        assert read_context([VALID], [state]).headers() == {"traceparent": VALID}


def root(export):
    return Span("root", "server", Context(1, 0, sampled=True), export)


def test_children_are_limited_and_an_ended_span_has_no_followers():
    ended = []
    span = root(ended.append)
    for _ in range(MAX_CHILDREN + 3):
        span.child("call").end()
    span.end()
    span.end()
    assert len(ended) == MAX_CHILDREN + 1
    assert (span.attributes, span.headers()) == ({"fairgate.spans_omitted": 3}, {})


class Rig:
    def __init__(self):
        self.metrics = Metrics()
        self.queue = trace_queue.SpanQueue("fairgate", self.metrics)

    def end(self, spans=1):
        for _ in range(spans):
            root(self.queue.put).end()

    def counts(self):
        (family,) = self.metrics.collect()
        return {sample.labels["outcome"]: sample.value for sample in family.samples}


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(trace_queue, "PAUSE_SECONDS", 0.01)
    yield (rig := Rig())
    await rig.queue.close()


def test_a_full_queue_drops_and_counts(rig, monkeypatch):
    monkeypatch.setattr(trace_queue, "MAX_SPANS", 20)
    monkeypatch.setattr(trace_queue, "BATCH_SPANS", 8)
    go_on = threading.Event()
    with HttpCollector(lambda out: go_on.wait(60) and answer(200)(out)) as collector:
        rig.queue.send_to(Tracing(endpoint=collector.url, insecure=True))
        rig.end()
        until(collector.exports)
        rig.end(25)
        go_on.set()
        until(lambda: rig.counts() == {"sent": 21, "failed": 0, "dropped": 5})
        assert (len(collector.spans()), len(collector.exports())) == (21, 4)


def test_failures_are_counted_and_logged_once(rig, caplog):
    caplog.set_level("INFO", "fairgate")
    moved = answer(307, headers="Location: /elsewhere\r\n")
    with HttpCollector(answer(401), moved, answer(200)) as collector:
        rig.queue.send_to(Tracing(endpoint=collector.url, insecure=True))
        for done in (1, 2, 3):
            rig.end()
            until(lambda done=done: sum(rig.counts().values()) == done)
    assert rig.counts() == {"sent": 1, "failed": 2, "dropped": 0}
    lost, again = [each.message for each in caplog.records if each.name == "fairgate"]
    assert ("401" in lost, again) == (True, "spans are exported again")


def test_an_unknown_certificate_is_refused(rig, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("fairgate.infra.telemetry.trace_otlp.TIMEOUT_SECONDS", 0.7)
    with HttpCollector(tls=private_tls(tmp_path)[0]) as collector:
        rig.queue.send_to(Tracing(endpoint=collector.url))
        rig.end()
        until(lambda: rig.counts()["failed"])
        assert collector.exports() == []
