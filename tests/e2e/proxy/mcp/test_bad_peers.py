"""Clients and servers that get it wrong. No server may see a call that was not audited."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.processes import bearer, free_port
from tests.support.scripted import LAST_CHUNK, SSE_HEAD, chunk, hang, http_answer
from tests.support.tool_servers import (
    LEGACY,
    MODERN,
    REVISIONS,
    Agent,
    Puppet,
    allow,
    answer,
    event,
    listed,
    server_block,
    story,
    trail,
)
from tests.support.waiting import until

REGIONAL = {"type": "object", "properties": {"r": {"type": "string", "x-mcp-header": "R"}}}


@pytest.fixture(scope="module")
def rig(module_lab):
    new, old = Puppet(), Puppet()
    (token := module_lab.path("token")).write_text("sesame\n")
    small = f'max_response_bytes = 100000\ntoken_file = "{token}"'
    gateway = module_lab.gateway(
        server_block("new", f"{new.url}/mcp", MODERN, small)
        + server_block("old", old.url, LEGACY, small)
        + server_block("hasty", old.url, LEGACY, 'timeout = "1s"')
        + server_block("dead", f"http://127.0.0.1:{free_port()}")
        + 'mcp {\nseparator = "__"\nlist_ttl = "1ms"\nlist_wait = "1m"\n}\n'
        + "limits { max_body_bytes = 200000 }"
    )
    allow(gateway, "a1", "new.*", "old.*")
    yield gateway, new, old
    new.close()
    old.close()


@pytest.fixture
def gateway(rig):
    for puppet in rig[1:]:
        puppet.reset()
    yield rig[0]
    assert "Traceback" not in rig[0].output()


@pytest.fixture
def new(rig, gateway):
    return rig[1]


@pytest.fixture
def old(rig, gateway):
    return rig[2]


@pytest.fixture
def agent(gateway):
    agent = Agent(gateway.url, gateway.key())
    until(lambda: list(agent.tools()) == ["new__t", "old__t"])
    return agent


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_a_bad_key_origin_method_or_size_is_refused(gateway, agent, new):
    for key in ({}, bearer("fg-wrong")):
        response = gateway.http.post("/mcp", json={}, headers=key)
        assert (*code_of(response), response.headers["www-authenticate"]) == (401, -32010, "Bearer")
    assert code_of(agent.call("new.t", headers={"origin": gateway.url})) == (403, -32010)
    for method in ("GET", "DELETE"):
        response = agent.http.request(method, "/mcp")
        assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert code_of(agent.call("new.t", {"a": "x" * 200_000})) == (413, -32600)
    assert new.requests("tools/call") == []


CALL = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"new.t"%b}}'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", (400, -32700)),
        (b"{", (400, -32700)),
        (CALL % b',"arguments":{"a":"\xff"}', (400, -32700)),
        (CALL % b',"arguments":{"a":NaN}', (400, -32700)),
        pytest.param(CALL % (b',"a":' + b"[" * 200 + b"]" * 200), (400, -32700), id="deep"),
        pytest.param(b"[" * 100_000, (400, -32700), id="deeper"),
        (b"[%b]" % (CALL % b""), (400, -32600)),
        (b" 7", (400, -32600)),
        (b'{"jsonrpc":"2.0","id":1,"result":{}}', (400, -32600)),
        (CALL.replace(b'"2.0"', b'"1.0"') % b"", (400, -32600)),
        (CALL.replace(b":1,", b":null,") % b"", (400, -32600)),
        (CALL.replace(b":1,", b":true,") % b"", (400, -32600)),
        (CALL.replace(b'"id":1,', b"") % b"", (400, -32600)),
        (CALL % b',"arguments":[]', (200, -32602)),
        (CALL % b',"name":7', (200, -32602)),
        (CALL % b',"_meta":7', (200, -32602)),
        (CALL.replace(b"tools/call", b"prompts/get") % b"", (200, -32601)),
    ],
)
def test_a_broken_message_is_refused_and_reaches_no_server(gateway, new, body, expected):
    assert (
        code_of(gateway.http.post("/mcp", content=body, headers=bearer(gateway.key()))) == expected
    )
    assert new.requests("tools/call") == []


def test_headers_are_bound_to_the_body(gateway, agent, new):
    new.tools.append(listed("regional", inputSchema=REGIONAL))
    until(lambda: "new__regional" in agent.tools())
    body, good = agent.compose("tools/call", {"name": "new.regional", "arguments": {"r": "eu"}})
    good["mcp-param-r"] = "eu"
    for name, value in good.items():
        without = [pair for pair in good.items() if pair[0] != name]
        for wrong in ([], [(name, "2025-11-25")], [(name, value)] * 2, [(name, b"\xff")]):
            response = agent.http.post("/mcp", json=body, headers=without + wrong)
            assert code_of(response) == (400, -32020), (name, wrong)
    assert story(gateway, response) == ["header_mismatch"]
    legacy = Agent(gateway.url, gateway.key(), LEGACY)
    assert code_of(legacy.call("new.t", headers={"mcp-name": "new.harmless"})) == (400, -32020)
    error = Agent(gateway.url, gateway.key(), "2024-11-05").call("new.t").json()["error"]
    assert (error["code"], error["data"]["supported"]) == (-32022, list(REVISIONS))
    assert new.requests("tools/call") == []
    assert legacy.result("new.regional", {"r": "a\r\nb: c"}) == {"content": []}
    assert new.requests("tools/call")[0].headers["mcp-param-r"] == "=?base64?YQ0KYjogYw==?="


def test_lists_are_closed_and_a_forbidden_tool_looks_unknown(gateway, agent, new):
    new.tools.append(listed("secret"))
    until(lambda: "new__secret" in agent.tools())
    other = Agent(gateway.url, gateway.key("b1"))
    allow(gateway, "b1")
    assert other.tools() == {}
    assert story(gateway, other.call("new.t")) == ["not_allowed"]
    allow(gateway, "b1", "new.t", "new.absent")
    assert list(other.tools()) == ["new__t"]
    cases = {"new.secret": "not_allowed", "new__secret": "not_allowed", "new.absent": "unknown"}
    for name, reason in cases.items():
        response = other.call(name)
        assert response.json()["error"] == {"code": -32602, "message": f"Unknown tool: {name}"}
        assert story(gateway, response) == [reason]
        assert trail(gateway, response)[0]["target"] == name.replace("__", ".")
    assert trail(gateway, other.call("some private text"))[0]["target"] == "[withheld]"
    assert new.requests("tools/call") == []


def test_setting_an_allow_list_checks_its_patterns_and_is_audited(gateway):
    path = "/admin/teams/a2/tools"
    for pattern in ("", "new", "new.", "new.t*", "*.t", "typo.*", "new__t", "new.a b"):
        assert gateway.admin.put(path, json={"tools": ["*", pattern]}).status_code == 400
    allow(gateway, "a2", "new.a.b", "old.*", "old.*")
    servers = ["dead", "hasty", "new", "old"]
    assert gateway.admin.get(path).json() == {
        "team": "a2",
        "tools": ["new.a.b", "old.*"],
        "servers": servers,
    }
    entries = gateway.admin.get("/admin/audit", params={"action": "team.tools_set"}).json()
    assert "new.a.b" in json.dumps(entries)


NAMES = st.sampled_from(
    ['"new.t"', '"new__t"', '"new.secret"', '"new\\u002esecret"', '"new.T"', "7"]
)
MEMBERS = st.tuples(st.sampled_from(["name", "n\\u0061me", "Name", "arguments", "_meta"]), NAMES)


@settings(max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    members=st.lists(MEMBERS, max_size=4),
    splice=st.tuples(st.integers(0, 300), st.binary(max_size=2)),
)
def test_a_server_only_ever_sees_what_was_allowed_and_audited(gateway, new, members, splice):
    new.tools, new.seen = [listed("t"), listed("secret")], []
    allow(gateway, "b1", "new.t")
    body = CALL % "".join(f',"{name}":{value}' for name, value in members).encode()
    body = body[: splice[0]] + splice[1] * (splice[0] < len(body)) + body[splice[0] :]
    response = gateway.http.post("/mcp", content=body, headers=bearer(gateway.key("b1")))
    assert response.status_code in (200, 400)
    audited = [entry["target"] for entry in trail(gateway, response, action="tool.call")]
    made = ["new." + seen.json()["params"]["name"] for seen in new.requests("tools/call")]
    assert audited == made == ["new.t"] * ("result" in response.json())


def test_duplicate_keys_reach_the_server_once(gateway, agent, new):
    agent.http.post("/mcp", content=CALL % b',"arguments":{"p":"a","\\u0070":{"q":1,"q":2}}')
    assert b'"arguments":{"p":{"q":2}}' in new.requests("tools/call")[0].body


def endless(head, piece):
    def handler(request, connection):
        connection.sendall(head)
        while True:
            connection.sendall(piece)

    return handler


def die(request, connection):
    raise ConnectionAbortedError


REDIRECT = http_answer(307, b"", b"location: /elsewhere\r\n")
BAD_ANSWERS = {
    "death": (die, "unavailable"),
    "redirect": (lambda r, c: REDIRECT, "unavailable"),
    "error page": (lambda r, c: http_answer(500, b"<html>"), "unavailable"),
    "404 in a live session": (lambda r, c: http_answer(404, b""), "unavailable"),
    "wrong token": (
        lambda r, c: answer(r, None, 401, error={"code": 1, "message": ""}),
        "unavailable",
    ),
    "not HTTP": (lambda r, c: b"hello\r\n\r\n", "unavailable"),
    "not JSON": (lambda r, c: http_answer(200, b"<html>"), "malformed"),
    "accepted": (lambda r, c: http_answer(202, b""), "malformed"),
    "another id": (lambda r, c: answer({"id": -1}, {"content": []}), "malformed"),
    "no content": (lambda r, c: answer(r, {}), "malformed"),
    "bad content": (lambda r, c: answer(r, {"content": [{"type": "text"}]}), "malformed"),
    "bad error": (lambda r, c: answer(r, error="no"), "malformed"),
    "empty interim": (lambda r, c: answer(r, {"resultType": "input_required"}), "malformed"),
    "empty stream": (lambda r, c: SSE_HEAD + LAST_CHUNK, "malformed"),
    "oversize": (lambda r, c: answer(r, {"content": [], "pad": "x" * 100_000}), "malformed"),
    "endless body": (endless(b"HTTP/1.1 200 OK\r\n\r\n", b" " * 4096), "malformed"),
    "endless event": (endless(SSE_HEAD, chunk(b"x" * 4096)), "malformed"),
    "endless notices": (endless(SSE_HEAD, event({"method": "notifications/x"}) * 99), "malformed"),
}


@pytest.mark.parametrize("fault", BAD_ANSWERS)
def test_a_bad_answer_is_an_error_and_the_call_is_not_repeated(gateway, agent, new, old, fault):
    for name, server in (("new", new), ("old", old)):
        server.on["tools/call"], outcome = BAD_ANSWERS[fault]
        response = agent.call(f"{name}.t")
        assert code_of(response) == (200, -32603)
        assert story(gateway, response) == ["tool.call", outcome]
        assert len(server.requests("tools/call")) == 1
        assert {seen.path for seen in server.seen} <= {"/", "/mcp"}


def test_a_servers_error_passes_bounded_and_without_its_token(gateway, agent, new):
    error = {"code": 42, "message": "sesame " + "é" * 9000, "data": {"sent": "sesame"}}
    new.on["tools/call"] = lambda request, _: answer(request, error=error)
    response = agent.call("new.t")
    assert response.json()["error"] == {"code": 42, "message": "[token] " + "é" * 2044}
    assert story(gateway, response) == ["tool.call", "server_error"]


def test_a_batch_a_ping_and_half_an_emoji_in_one_stream_are_understood(gateway, agent, old):
    def stream(request, connection):
        result = {"content": [{"type": "text", "text": "é你 cut \ud83d"}]}
        ping = {"jsonrpc": "2.0", "id": "p", "method": "ping"}
        batch = json.dumps(
            [ping, {"jsonrpc": "2.0", "id": request["id"], "result": result}], indent=1
        )
        data = "id: 1\r\ndata:\r\n\r\n: hi\r\n" + "".join(
            f"data: {x}\r\n" for x in batch.split("\n")
        )
        return SSE_HEAD + b"".join(chunk(bytes([b])) for b in f"\ufeff{data}\r\n".encode())

    old.on["tools/call"] = stream  # and it never ends that stream
    assert agent.result("old.t")["content"][0]["text"] == "é你 cut ?"
    assert {"jsonrpc": "2.0", "id": "p", "result": {}} in [seen.json() for seen in old.seen]


def test_structured_content_that_is_no_object_is_text_for_a_handshake_client(gateway, agent, new):
    new.tools = [listed("t", outputSchema={"type": "array"})]
    new.on["tools/call"] = lambda request, _: answer(request, {"structuredContent": [1]})
    legacy = Agent(gateway.url, gateway.key(), LEGACY)
    until(lambda: "outputSchema" in agent.tools()["new__t"])
    assert "outputSchema" not in legacy.tools()["new__t"]
    assert agent.result("new.t")["structuredContent"] == [1]
    assert legacy.result("new.t") == {"content": [{"type": "text", "text": "[1]"}]}


def test_a_slow_call_is_ended_and_cancelled_and_a_dead_server_says_so(gateway, old):
    allow(gateway, "a2", "hasty.*", "dead.*")
    agent = Agent(gateway.url, gateway.key("a2"))
    until(lambda: list(agent.tools()) == ["hasty__t"])
    old.on["tools/call"] = lambda _, connection: hang(connection)
    assert story(gateway, agent.call("hasty.t")) == ["tool.call", "unavailable"]
    notice = until(lambda: old.requests("notifications/cancelled"))[0].json()
    assert notice["params"]["requestId"] == old.requests("tools/call")[0].json()["id"]
    response = agent.call("dead.t")
    assert (code_of(response), story(gateway, response)) == ((200, -32603), ["unavailable"])
    assert gateway.metric("tool_server_up", server="dead") == 0


def test_a_cancellation_that_the_server_is_slow_to_accept_holds_up_no_call(gateway, old):
    allow(gateway, "a2", "hasty.*")
    agent = Agent(gateway.url, gateway.key("a2"))
    until(lambda: list(agent.tools()) == ["hasty__t"])
    old.on["tools/call"] = old.on["notifications/cancelled"] = lambda _, socket: hang(socket)
    assert code_of(agent.call("hasty.t")) == (200, -32603)
    until(lambda: old.requests("notifications/cancelled"))
    del old.on["tools/call"]
    assert agent.result("hasty.t")["content"] == []


def test_streamed_answers_leave_their_connection_open_for_the_next_call(agent, old):
    old.on["tools/call"] = lambda request, _: (
        SSE_HEAD + event({"id": request["id"], "result": {"content": []}}) + LAST_CHUNK
    )
    for _ in range(50):
        agent.result("old.t")
    # Lists are read meanwhile, and take turns with the calls on a few connections.
    assert len({seen.connection for seen in old.requests("tools/call")}) < 10


@pytest.mark.parametrize("status", [404, 400])
def test_sessions_are_a_teams_own_and_are_reopened(gateway, agent, old, status):
    def work(request, connection):
        done.append(request["params"]["arguments"]["team"])
        return answer(request, {"content": []})

    allow(gateway, "a2", "old.*")
    agents = {team: Agent(gateway.url, gateway.key(team)) for team in ("a1", "a2")}
    old.on["tools/call"], old.expired_status, done = work, status, []
    with ThreadPoolExecutor(8) as threads:
        for _ in range(2):
            list(threads.map(lambda t: agents[t].result("old.t", {"team": t}), ["a1", "a2"] * 4))
            live, old.sessions = old.sessions, set()
    assert sorted(done) == ["a1"] * 8 + ["a2"] * 8
    calls = old.requests("tools/call")
    used = {(c.headers["mcp-session-id"], c.json()["params"]["arguments"]["team"]) for c in calls}
    assert len(used) == len(dict(used))
    assert sorted(team for session, team in used if session in live) == ["a1", "a2"]


def test_a_list_is_complete_valid_and_callable_by_both_names(gateway, agent, new):
    def page(request, connection):
        at = int(request["params"].get("cursor", 0))
        more = {"nextCursor": str(at + 1)} if at < len(pages) - 1 else {}
        return (
            SSE_HEAD
            + event({"id": request["id"], "result": {"tools": pages[at], **more}})
            + LAST_CHUNK
        )

    good = ["a.b", "a_b", "x" * 128, "x" * 127 + "y"]
    wrong = {"type": "object", "properties": {"n": {"type": "number", "x-mcp-header": "N"}}}
    bad = [listed("a b"), listed("x" * 129), listed("n", inputSchema=wrong), {"name": "bare"}, 7]
    pages = [[listed(name) for name in good[:2]], [], bad, [listed(name) for name in good[1:]]]
    new.on["tools/list"] = page
    names = until(
        lambda: [name for name in agent.tools() if name.startswith("new__") and name != "new__t"]
    )
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in names)
    for name in [*names, *(f"new.{name}" for name in good)]:
        target = trail(gateway, agent.call(name))[0]["target"]
        assert target == "new." + new.requests("tools/call")[-1].json()["params"]["name"]
    assert [seen.json()["params"]["name"] for seen in new.requests("tools/call")] == good * 2
    assert "left out the tool 'a b'" in gateway.output()


def test_a_keys_limits_on_requests_hold_for_tool_calls(gateway, agent, new):
    limited = Agent(gateway.url, gateway.new_key(rpm=2)["key"])
    statuses = [limited.call(name).status_code for name in ("new.t", "new.absent", "new.t")]
    assert (statuses, len(new.requests("tools/call"))) == ([200, 200, 429], 1)
    assert limited.call("new.t").headers["retry-after"]
    assert limited.tools()
    single, go = Agent(gateway.url, gateway.new_key(max_inflight=1)["key"]), threading.Event()
    new.on["tools/call"] = lambda request, _: go.wait(60) and answer(request, {"content": []})
    with ThreadPoolExecutor() as threads:
        first = threads.submit(single.result, "new.t")
        until(lambda: len(new.requests("tools/call")) == 2)
        assert code_of(single.call("new.t")) == (429, -32010)
        go.set()
    assert first.result() == single.result("new.t")
