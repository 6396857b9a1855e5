"""A team's guardrails on all that goes to a tool and comes from it."""

import hashlib
import json

import pytest

from tests.support.scripted import LAST_CHUNK, SSE_HEAD
from tests.support.tool_servers import (
    MODERN,
    Agent,
    Puppet,
    allow,
    answer,
    event,
    messages,
    server_block,
    story,
    trail,
)

SECRET = "ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3oR6"
IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png"}
GUARDRAILS = """
guardrail "masking" {
  type = "hide_secrets"
  teams = ["a1"]
  unreadable = "strip"
  timeout = "1m"
}
guardrail "blocking" {
  type = "hide_secrets"
  teams = ["a2"]
  action = "block"
  timeout = "1m"
}
"""


@pytest.fixture(scope="module")
def rig(module_lab):
    server = Puppet()
    gateway = module_lab.gateway(server_block("s", server.url, MODERN) + GUARDRAILS)
    for team in ("a1", "a2", "b1"):
        allow(gateway, team, "*")
    yield gateway, server
    server.close()
    assert "Traceback" not in gateway.output()


@pytest.fixture
def gateway(rig):
    return rig[0]


@pytest.fixture
def server(rig):
    rig[1].reset()
    return rig[1]


def agent_of(gateway, team):
    return Agent(gateway.url, gateway.key(team))


def test_arguments_are_masked_and_the_digest_is_of_what_was_sent(gateway, server):
    answers = {"q": {"action": "accept", "content": {"token": SECRET}}}
    params = {"name": "s.t", "arguments": {"deep": [{"t": f"use {SECRET}"}], "n": 1}}
    response = agent_of(gateway, "a1").post("tools/call", params | {"inputResponses": answers})
    (seen,) = server.requests("tools/call")
    assert SECRET.encode() not in seen.body
    sent = seen.json()["params"]
    assert sent["arguments"]["deep"][0]["t"].startswith("use ")
    assert sent["inputResponses"]["q"]["action"] == "accept"
    canonical = json.dumps(sent["arguments"], sort_keys=True, separators=(",", ":")).encode()
    audited = trail(gateway, response)[0]["detail"]["arguments_sha256"]
    assert audited == hashlib.sha256(canonical).hexdigest()


def test_blocked_arguments_reach_no_server(gateway, server):
    response = agent_of(gateway, "a2").call("s.t", {"t": SECRET})
    error = response.json()["error"]
    assert (error["code"], error["data"]) == (-32010, {"code": "guardrail_violation"})
    assert (story(gateway, response), server.requests("tools/call")) == (["guardrail"], [])


FORM = {"message": SECRET, "requestedSchema": {"type": "object", "properties": {}}}
ASK = {"q": {"method": "elicitation/create", "params": FORM}}
RESOURCE = {"type": "resource", "resource": {"uri": "a://b", "text": SECRET}}
LINK = {"type": "resource_link", "name": "n", "uri": "a://b"}
LEAKS = {
    "text": {"result": {"content": [{"type": "text", "text": SECRET}]}},
    "resource": {"result": {"content": [RESOURCE]}},
    "link": {"result": {"content": [LINK | {"uri": f"a://{SECRET}"}]}},
    "icon": {"result": {"content": [LINK | {"icons": [{"src": f"a://b?t={SECRET}"}]}]}},
    "annotation": {"result": {"content": [LINK | {"annotations": {"note": SECRET}}]}},
    "structured": {"result": {"content": [], "structuredContent": {"a": [SECRET]}}},
    "meta": {"result": {"content": [], "_meta": {"a": SECRET}}},
    "question": {"result": {"resultType": "input_required", "inputRequests": ASK}},
    "error": {"error": {"code": 1, "message": f"Bad token {SECRET}"}},
    "error data": {"error": {"code": 1, "message": "Bad token", "data": {"token": SECRET}}},
}


@pytest.mark.parametrize("place", LEAKS)
def test_whatever_comes_back_is_checked(gateway, server, place):
    server.on["tools/call"] = lambda request, _: answer(request, **LEAKS[place])
    plain, masked, blocked = (agent_of(gateway, t).call("s.t") for t in ("b1", "a1", "a2"))
    assert [SECRET in each.text for each in (plain, masked, blocked)] == [True, False, False]
    assert story(gateway, masked) == story(gateway, plain)
    assert story(gateway, blocked) == ["tool.call", "withheld"]


def test_a_result_that_is_json_in_a_text_stays_json(gateway, server):
    block = {"type": "text", "text": '{"password": 20241231}'}
    server.on["tools/call"] = lambda request, _: answer(request, {"content": [block]})
    [masked] = agent_of(gateway, "a1").result("s.t")["content"]
    assert json.loads(masked["text"]) == {"password": "[PASSWORD]"}


def test_progress_is_checked(gateway, server):
    def stream(request, connection):
        token = request["params"]["_meta"]["progressToken"]
        params = {"progressToken": token, "progress": 1, "message": f"using {SECRET}"}
        progress = event({"method": "notifications/progress", "params": params})
        result = event({"id": request["id"], "result": {"content": []}})
        return SSE_HEAD + progress + result + LAST_CHUNK

    server.on["tools/call"] = stream
    masked, blocked = (
        messages(agent_of(gateway, team).call("s.t", meta={"progressToken": "p"}))
        for team in ("a1", "a2")
    )
    assert masked[0]["params"]["message"].startswith("using ")
    assert SECRET not in str(masked)
    assert blocked[0]["params"] == {"progressToken": "p", "progress": 1}
    assert blocked[1]["result"]["content"] == []


def test_binary_content_follows_the_setting_unreadable(gateway, server):
    server.on["tools/call"] = lambda request, _: answer(request, {"content": [IMAGE]})
    assert agent_of(gateway, "b1").result("s.t")["content"] == [IMAGE]
    assert agent_of(gateway, "a1").result("s.t")["content"][0]["text"].startswith("[removed")
    refused = agent_of(gateway, "a2").call("s.t").json()["error"]
    assert refused["data"] == {"code": "guardrail_unreadable"}
