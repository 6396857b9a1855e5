"""Trace context, and the limits on spans and on their queue."""

import asyncio
import subprocess
import sys
import threading

import pytest
import uvloop

from fairgate.infra.config.schema.services import Tracing
from fairgate.infra.telemetry import spans
from fairgate.infra.telemetry.traces import UNTRACED, read_context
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


class Rig:
    def __init__(self):
        self.outcomes = {}
        self.recorder = None

    def send_to(self, settings):
        self.recorder = spans.Recorder("fairgate", settings, self.outcomes)

    def root(self):
        return self.recorder.begin("root", UNTRACED)

    def end(self, count=1):
        for _ in range(count):
            self.root().end()

    def counts(self):
        return {outcome: count for (outcome,), count in self.outcomes.items()}


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(spans, "PAUSE_SECONDS", 0.01)
    yield (rig := Rig())
    await rig.recorder.close()


async def test_children_and_events_are_limited_and_an_ended_span_is_left_alone(rig, caplog):
    with HttpCollector() as collector:
        rig.send_to(Tracing(endpoint=collector.url, insecure=True))
        span = rig.root()
        for number in range(spans.MAX_CHILDREN + 3):
            span.child("call").end()
            span.event(str(number), {})
        span.set({"unknown": None, "empty": ""})
        span.end()
        span.end()
        span.set({"late": 1})
        span.fail("late")
        await rig.recorder.close()
        assert len(collector.spans()) == spans.MAX_CHILDREN + 1
        (root,) = [each for each in collector.spans() if each.name == "root"]
    assert (root.attributes, span.headers()) == ({"fairgate.spans_omitted": 3}, {})
    assert [int(name) for name, _ in root.events] == [*range(spans.MAX_CHILDREN)]
    assert (root.failed, caplog.messages) == (False, [])


def test_processes_start_while_spans_are_being_exported(rig):
    """uvloop runs Python's fork hooks before each exec, and the SDK's hooks start threads."""

    async def start_children():
        for _ in range(20):
            rig.end(10)
            assert await (await asyncio.create_subprocess_exec("true")).wait() == 0

    with HttpCollector() as collector:
        rig.send_to(Tracing(endpoint=collector.url, insecure=True))
        uvloop.run(start_children())
        until(lambda: rig.counts()["sent"] == 200)
        assert len(collector.spans()) == 200


def test_a_gateway_without_the_block_does_not_import_opentelemetry():
    code = """
import sys
import fairgate.server.gateway
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.infra.telemetry.tracer import Tracer

Tracer("fairgate", Metrics()).configure(None)
sys.exit("opentelemetry" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_full_queue_drops_and_counts(rig, monkeypatch):
    monkeypatch.setattr(spans, "MAX_SPANS", 20)
    monkeypatch.setattr(spans, "BATCH_SPANS", 8)
    go_on = threading.Event()
    with HttpCollector(lambda out: go_on.wait(60) and answer(200)(out)) as collector:
        rig.send_to(Tracing(endpoint=collector.url, insecure=True))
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
        rig.send_to(Tracing(endpoint=collector.url, insecure=True))
        for done in (1, 2, 3):
            rig.end()
            until(lambda done=done: sum(rig.counts().values()) == done)
    assert rig.counts() == {"sent": 1, "failed": 2, "dropped": 0}
    lost, again = [each.message for each in caplog.records if each.name == "fairgate"]
    assert ("401" in lost, again) == (True, "spans are exported again")


def test_an_unknown_certificate_is_refused(rig, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("fairgate.infra.telemetry.otlp.TIMEOUT_SECONDS", 0.7)
    with HttpCollector(tls=private_tls(tmp_path)[0]) as collector:
        rig.send_to(Tracing(endpoint=collector.url))
        rig.end()
        until(lambda: rig.counts()["failed"])
        assert collector.exports() == []
