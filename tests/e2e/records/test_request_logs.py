"""What a running gateway writes to request logs, and when."""

import json
import re
from datetime import UTC, datetime

import pytest

from tests.support.exporting import (
    LOCAL,
    children,
    damage_spooled,
    logged,
    logging_block,
    obstruct,
    reload,
)
from tests.support.processes import bearer, model_block, write_config
from tests.support.scripted import http_answer, send
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for

ORGS = 'org "a" {\n share = 1\n' + "".join(f' team "a{n}" {{}}\n' for n in range(1, 5)) + "}\n"


@pytest.fixture(scope="module")
def engine(module_lab):
    return module_lab.engine()


@pytest.fixture(scope="module")
def upstream(module_lab):
    return module_lab.scripted()


@pytest.fixture(scope="module")
def gateway(module_lab, engine, upstream):
    blocks = logging_block("plain", ["a1"], batch_interval="100ms")
    blocks += logging_block("full", ["a2"], batch_records=1, content=True)
    blocks += logging_block("cut", ["a3"], batch_records=1, content=True, max_content_bytes=101)
    models = model_block("m", engine.url) + model_block("scripted", upstream.url)
    return module_lab.gateway(models + LOCAL + blocks, orgs=ORGS)


def line_of(gateway, response, block):
    def find():
        lines = logged(gateway.config.parent / "out" / "requests" / block)
        return [line for line in lines if line["request_id"] == response.headers["x-request-id"]]

    [line] = until(find, "the request's line")
    return line


def test_by_default_a_line_is_the_spend_record_and_other_teams_have_none(gateway):
    unlogged = gateway.post(CHAT, body_for(CHAT), gateway.key("a4"))
    person = gateway.admin.post("/admin/users", json={"name": "ada@example.org"})
    gateway.admin.put(
        "/admin/users/ada@example.org/roles", json={"role": "team_admin", "team": "a1"}
    )
    key = gateway.new_key("a1", owner="ada@example.org")
    body = body_for(CHAT, "a private prompt", user="ada@example.org")
    response = gateway.post(CHAT, body, key["key"])
    line, spent = line_of(gateway, response, "plain"), gateway.spent_by(key)
    age = datetime.now(UTC) - datetime.fromisoformat(line.pop("time"))
    assert 0 <= line.pop("latency_ms") < 60_000
    assert 0 <= age.total_seconds() < 60
    assert line == {
        "request_id": response.headers["x-request-id"],
        "org": "a",
        "team": "a1",
        "project": "",
        "key_id": key["id"],
        "user_id": person.json()["id"],
        "model": "m",
        "pool": "gpus",
        "upstream": "u0",
        **{name: spent[name] for name in ("prompt_tokens", "completion_tokens", "cached_tokens")},
        "cache_write_tokens": 0,
        "cost": spent["gpu_hours"],
        "unit": "gpu_hours",
        "route": "chat",
        "status": 200,
        "priority": 0,
        "borrowed": False,
        "stream": False,
        "estimated": False,
        "tags": [],
    }
    out = gateway.config.parent / "out"
    assert unlogged.headers["x-request-id"] not in json.dumps(logged(out))
    [path] = out.glob("requests/plain/*/*/*/*")
    day = datetime.fromtimestamp(int(path.name[:10]), UTC)
    assert re.search(rf"/{day:%Y/%m/%d}/\d{{19}}-\d+\.jsonl\.gz$", str(path))


def test_content_is_the_request_and_the_answer_as_they_travelled(gateway):
    body, key = body_for(CHAT, "é\n你好"), gateway.key("a2")
    whole = gateway.http.post(CHAT, content=json.dumps(body, indent=2), headers=bearer(key))
    assert line_of(gateway, whole, "full")["content"] == {
        "request": body,
        "request_truncated": False,
        "response": whole.json(),
        "response_truncated": False,
    }
    with gateway.stream(CHAT, body, key) as streamed:
        events = streamed.read().decode()
    assert line_of(gateway, streamed, "full")["content"]["response"] == events
    assert "你好" not in gateway.output()


def test_content_is_cut_between_characters(gateway):
    sent = json.dumps(body_for(CHAT, "你" * 100), ensure_ascii=False).encode()
    for padding in (b"", b" "):
        body = padding + sent
        response = gateway.http.post(CHAT, content=body, headers=bearer(gateway.key("a3")))
        assert line_of(gateway, response, "cut")["content"] == {
            "request": body[:101].decode(errors="ignore"),
            "request_truncated": True,
            "response": response.text[:101],
            "response_truncated": True,
        }


def test_failed_and_abandoned_requests_are_logged(gateway, upstream):
    upstream.always(send(http_answer(400, b'{"error": {"message": "no"}}')))
    failed = gateway.post(CHAT, body_for(CHAT, model="scripted"), gateway.key("a2"))
    assert line_of(gateway, failed, "full")["status"] == 400
    with gateway.stream(CHAT, body_for(CHAT, "[tokens=3000]"), gateway.key("a2")) as left:
        first = next(left.iter_lines())
    line = line_of(gateway, left, "full")
    assert line["status"] == 499
    assert line["content"]["response"].startswith(first)


def test_logs_appear_change_and_go_with_reloads_and_end_with_the_gateway(lab, engine):
    models = model_block("m", engine.url)
    gateway = lab.gateway(models)
    folder = gateway.config.parent

    def ask_under(blocks):
        write_config(folder, models + blocks)
        assert reload(gateway)
        return gateway.post(CHAT, body_for(CHAT)).headers["x-request-id"]

    def seen():
        return [(line["request_id"], "content" in line) for line in logged(folder / "out")]

    assert children(gateway) == []
    first = ask_under(LOCAL + logging_block(batch_interval="1h"))
    second = ask_under(LOCAL + logging_block(batch_interval="1h", content=True))
    until(lambda: seen() == [(first, False)], "the flush at a reload")
    ask_under("")
    assert children(gateway) == []
    assert seen() == [(first, False), (second, True)]
    last = ask_under(LOCAL + logging_block(batch_interval="1h"))
    assert gateway.stop() == 0
    assert seen() == [(first, False), (second, True), (last, False)]
    assert "Traceback" not in gateway.output()


def test_a_damaged_batch_and_a_crash_lose_lines_that_the_accounts_still_count(lab, engine):
    blocks = LOCAL + logging_block(batch_records=3, batch_interval="1h")
    gateway = lab.gateway(model_block("m", engine.url) + blocks)
    out, key = gateway.config.parent / "out", gateway.new_key()
    obstacle = obstruct(out / "requests")
    answers = [gateway.post(CHAT, body_for(CHAT), key["key"]) for _ in range(8)]
    closed = int(damage_spooled(gateway, "requests/").rpartition("/")[2][:10])
    obstacle.unlink()
    when = f"{datetime.fromtimestamp(closed, UTC):%Y-%m-%d %H:%M:%S} UTC"
    gateway.wait_for(f'alert export_failed: .*The request log "log" lacks .* closed at {when}')
    until(lambda: logged(out), "the second batch")
    assert gateway.spent_by(key, 8)["requests"] == 8
    gateway.kill()
    gateway.start()
    noted = gateway.admin.get("/admin/audit", params={"kind": "system"}).json()
    runs = [entry["action"] for entry in noted if entry["action"].startswith("gateway.")]
    assert runs == ["gateway.started", "gateway.started"]
    assert gateway.stop() == 0
    ids = [answer.headers["x-request-id"] for answer in answers]
    assert [line["request_id"] for line in logged(out)] == ids[3:6]
