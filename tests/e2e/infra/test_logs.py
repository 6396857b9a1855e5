"""The process's log: its formats, request ids, and what must stay out of it."""

import json
import logging
import socket

import pytest

from fairgate.infra.telemetry import logs
from tests.support.exporting import reload
from tests.support.processes import bearer, model_block
from tests.support.scripted import hang, http_answer, send
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for

PROMPT = "a prompt about marmots"
JSON = 'log {\n format = "json"\n level = "debug"\n access = true\n}\n'
GUARDED = 'guardrail "secrets" {\n type = "hide_secrets"\n teams = ["b1"]\n timeout = "60s"\n}\n'


@pytest.fixture(scope="module")
def logged(module_lab):
    upstream = module_lab.scripted()
    gateway = module_lab.gateway(JSON + GUARDED + "retries = 1\n" + model_block("m", upstream.url))
    yield gateway, upstream
    assert "marmots" not in gateway.output()
    assert gateway.key() not in gateway.output()


def lines(gateway):
    whole = gateway.output().split("\n")[:-1]
    return [json.loads(line) for line in whole if not line.startswith("Fairgate is listening")]


def lines_of(gateway, answer):
    """Once the gateway's access line is among them."""

    def found():
        own = [x for x in lines(gateway) if x.get("request_id") == answer.headers["x-request-id"]]
        return any("route" in x and x["process"] == "gateway" for x in own) and own

    return until(found, "the access line")


def ask(gateway, team="a1"):
    body = body_for(CHAT) | {"messages": [{"role": "user", "content": PROMPT}]}
    return gateway.post(f"{CHAT}?q=marmots", body, gateway.key(team))


def test_a_failed_attempt_and_the_access_line_carry_the_requests_id(logged):
    gateway, upstream = logged
    upstream.will(send(http_answer(502, b"{}")))
    *others, access = lines_of(gateway, ask(gateway))
    assert [line["level"] for line in others] == ["warning"]
    assert (access["method"], access["route"], access["status"]) == ("POST", CHAT, 200)
    assert (access["client"], access["pid"]) == ("127.0.0.1", gateway.process.pid)
    assert access["duration_ms"] > 0


def test_a_sidecar_logs_under_the_same_id(logged):
    gateway, _ = logged
    answer = ask(gateway, "b1")
    until(lambda: "guardrails" in {x["process"] for x in lines_of(gateway, answer)}, "its line")


def test_refusals_and_admin_requests_have_the_id_of_their_answer(logged):
    gateway, _ = logged
    for answer, route in (
        (gateway.http.get("/marmots"), "none"),
        (gateway.http.get("/v1/models", headers=bearer("marmots")), "/v1/models"),
        (gateway.admin.get("/admin/keys", headers={"x-request-id": "mine-1"}), "/admin/keys"),
        (gateway.admin.get("/admin/keys", headers={"x-request-id": "a marmots"}), "/admin/keys"),
    ):
        (line,) = lines_of(gateway, answer)
        assert (line["route"], line["status"]) == (route, answer.status_code)
    assert gateway.admin.get("/admin/users/marmots/tokens").status_code == 404


def test_a_client_that_leaves_is_499(logged):
    gateway, upstream = logged
    upstream.will(send(hang))
    body = json.dumps(body_for(CHAT))
    head = f"POST {CHAT} HTTP/1.1\r\nx-api-key: {gateway.key()}\r\ncontent-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: gateway.metric("upstream_inflight"), "the call")
    until(lambda: any(line.get("status") == 499 for line in lines(gateway)), "its line")
    assert not any(line.get("route") == "/metrics" for line in lines(gateway))


def test_the_default_is_text_without_access_lines_until_a_reload(lab):
    gateway = lab.gateway(model_block("m", lab.scripted().url))
    assert ask(gateway).headers["x-request-id"] not in gateway.output()
    gateway.config.write_text(gateway.config.read_text() + "log { access = true }\n")
    assert reload(gateway)
    request_id = ask(gateway).headers["x-request-id"]
    gateway.wait_for(f" INFO {request_id} request method=POST route={CHAT} status=200 ")


HOSTILE = 'x\n2026-01-01 00:00:00,000 ERROR forged\r\x1b[2J\u2028\u202e\ud800"}%s é'


def test_users_text_cannot_forge_a_line_or_steer_a_terminal():
    record = logging.makeLogRecord({"msg": "%s", "args": (HOSTILE,), "levelname": "INFO"})
    first, second = logs._Text().format(record).splitlines()
    assert first.endswith(" INFO x")
    assert second.startswith("  2026")
    assert second.endswith(r'forged\r\x1b[2J\u2028\u202e\ud800"}%s é')
    line = logs._Json("gateway").format(record)
    assert line.isascii()
    assert line.isprintable()
    assert json.loads(line)["message"] == HOSTILE
