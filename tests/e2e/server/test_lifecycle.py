"""Stopping, crashing and restarting, on both stores."""

import json
import signal
import subprocess
import threading

import httpx
import pytest

from tests.support.processes import FAIRGATE, model_block
from tests.support.scripted import LAST_CHUNK, SSE_HEAD, chunk, events_of, hang, send
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for, data_of

EVENTS = list(map(chunk, events_of("chat-stream-continuous-usage")))


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, lab):
    if request.param == "sqlite":
        return ""
    return lab.store(request.getfixturevalue("postgres"))


def exported(gateway):
    command = [*FAIRGATE, "export", "-c", gateway.config, "--format", "json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["rows"]


def refuses_connections(gateway):
    try:
        httpx.get(f"{gateway.url}/healthz", trust_env=False)
    except httpx.TransportError:
        return True
    return False


def test_keys_spend_and_fair_share_usage_survive_a_restart(lab, store):
    gateway = lab.gateway(model_block("m", lab.scripted().url) + store)
    for team in ("a1", "b1", "b1"):
        gateway.post(CHAT, body_for(CHAT), gateway.key(team))
    before = gateway.org("b")
    assert gateway.stop() == 0
    assert [row["requests"] for row in exported(gateway)] == [1, 2]
    gateway.start()
    after = gateway.org("b")
    assert after["usage"] == pytest.approx(before["usage"], rel=1e-3) == 0.000146
    assert after["rank"] == before["rank"] == 1
    assert gateway.post(CHAT, body_for(CHAT), gateway.key("a1")).is_success
    assert gateway.spend() == exported(gateway)


def test_sigterm_lets_a_running_stream_finish(lab, store):
    upstream, go_on = lab.scripted(), threading.Event()
    upstream.will(send(SSE_HEAD, *EVENTS[:2], lambda _: go_on.wait(30), *EVENTS[2:], LAST_CHUNK))
    gateway = lab.gateway(model_block("m", upstream.url) + store)
    with gateway.stream(CHAT, body_for(CHAT)) as response:
        gateway.process.terminate()
        until(lambda: refuses_connections(gateway), "the listener to close")
        go_on.set()
        assert data_of(response.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
    assert gateway.process.wait(30) == 0
    assert [row["completion_tokens"] for row in exported(gateway)] == [4]


@pytest.mark.parametrize("cause", ["drain_timeout", "second signal"])
def test_what_outlasts_the_drain_gets_an_error_and_a_record(lab, cause):
    upstream = lab.scripted()
    upstream.will(send(SSE_HEAD, *EVENTS[:3], hang))
    patience = "300ms" if cause == "drain_timeout" else "1h"
    gateway = lab.gateway(
        model_block("m", upstream.url) + f'limits {{ drain_timeout = "{patience}" }}'
    )
    with gateway.stream(CHAT, body_for(CHAT)) as response:
        gateway.process.terminate()
        if cause == "second signal":
            until(lambda: refuses_connections(gateway), "the listener to close")
            gateway.process.send_signal(signal.SIGINT)
        assert data_of(response.read().decode())[-1]["error"]["code"] == "shutting_down"
    assert gateway.process.wait(30) == 0
    assert "Traceback" not in gateway.output()
    assert [row["completion_tokens"] for row in exported(gateway)] == [2]


def test_a_store_outage_and_a_kill_lose_no_journalled_record(lab, postgres):
    gateway = lab.gateway(model_block("m", lab.scripted().url) + lab.store(postgres))
    assert gateway.post(CHAT, body_for(CHAT)).is_success
    assert gateway.spend()[0]["requests"] == 1
    journal = gateway.config.parent / ".fairgate" / "journal"
    postgres.stop()
    try:
        for _ in range(20):
            assert gateway.post(CHAT, body_for(CHAT)).is_success
        assert gateway.post(CHAT, body_for(CHAT), "fg-never-seen").status_code == 503
        assert gateway.admin.get("/admin/spend").status_code == 503
        until(lambda: sum(f.read_bytes().count(b"\n") for f in journal.glob("*.jsonl")) == 20)
        gateway.kill()
    finally:
        postgres.start()
    gateway.start()
    assert [(row["requests"], row["prompt_tokens"]) for row in gateway.spend()] == [(21, 21 * 33)]
