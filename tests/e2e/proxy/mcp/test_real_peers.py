"""The SDK as client, and the SDK and the reference server as servers, in every pairing."""

import asyncio
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from tests.support import tool_servers_sdk
from tests.support.node import Everything
from tests.support.processes import FAIRGATE, MASTER_KEY, bearer
from tests.support.tool_servers import (
    LEGACY,
    MODERN,
    REVISIONS,
    Agent,
    SdkServer,
    allow,
    messages,
    server_block,
    story,
    trail,
)
from tests.support.waiting import until

SERVERS = {"new": MODERN, "old": LEGACY, "june": "2025-06-18", "march": "2025-03-26", "auto": None}
ASKS = "new.test_input_required_result_multi_round"


@pytest.fixture(scope="module")
def gateway(module_lab):
    sdk = module_lab.own(SdkServer(module_lab.path("sdk.log")))
    everything = module_lab.own(Everything(module_lab.path("everything.log")))
    (token := module_lab.path("token")).write_text("\ufeffthe-servers-token\r\n", encoding="utf-8")
    blocks = [server_block(n, sdk.url, v, f'token_file = "{token}"') for n, v in SERVERS.items()]
    blocks += [server_block("everything", everything.url), 'mcp { list_wait = "1m" }']
    gateway = module_lab.gateway("".join(blocks))
    allow(gateway, "a1", "*")
    yield gateway
    assert "Traceback" not in gateway.output()


@pytest.fixture
def agent(gateway):
    return Agent(gateway.url, gateway.key())


@asynccontextmanager
async def connect(gateway, mode, **options):
    async with httpx2.AsyncClient(
        headers=bearer(gateway.key()), trust_env=False, timeout=60
    ) as http:
        transport = streamable_http_client(f"{gateway.url}/mcp", http_client=http)
        async with Client(transport, mode=mode, **options) as client:
            yield client


@pytest.mark.parametrize(("mode", "revision"), [("auto", MODERN), ("legacy", LEGACY)])
async def test_the_sdk_lists_and_calls_every_kind_of_server(gateway, mode, revision):
    async with connect(gateway, mode) as client:
        assert client.protocol_version == revision
        names = {tool.name for tool in (await client.list_tools()).tools}
        assert {f"{s}.{tool}" for s in SERVERS for tool in tool_servers_sdk.TOOLS} <= names
        assert len([name for name in names if name.startswith("everything.")]) == 13
        arguments = {"text": "é你好\n\u2028", "none": None, "big": 2**63 + 1, "list": [1.5, {}]}
        for server in SERVERS:
            assert (
                await client.call_tool(f"{server}.echo", arguments)
            ).structured_content == arguments
            seen = (
                await client.call_tool(f"{server}.headers", {"region": "Zürich"})
            ).structured_content
            assert seen["mcp-protocol-version"] == (SERVERS[server] or MODERN)
            assert seen["authorization"] == "Bearer the-servers-token"
            assert gateway.key() not in str(seen)
        assert seen["mcp-param-region"] == "=?base64?WsO8cmljaA==?="
        summed = await client.call_tool("everything.get-sum", {"a": 2, "b": 3})
        assert "5" in summed.content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_progress_arrives_in_order(gateway, mode):
    async def note(*progress):
        seen.append(progress)

    async with connect(gateway, mode) as client:
        for server in ("new", "old"):
            seen = []
            await client.call_tool(f"{server}.test_tool_with_progress", progress_callback=note)
            assert seen == [(done, 100, f"{done} done") for done in (0, 50, 100)]
        seen, steps = [], {"duration": 0.1, "steps": 2}
        await client.call_tool("everything.trigger-long-running-operation", steps, None, note)
        assert seen == [(1, 2, None), (2, 2, None)]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("server", ["new", "old"])
async def test_the_sdks_cancellation_reaches_the_server(gateway, agent, mode, server):
    async def note(*_):
        running.set()

    tag, running = mode + server, asyncio.Event()
    async with connect(gateway, mode) as client:
        call = asyncio.create_task(client.call_tool(f"{server}.wait", {"tag": tag}, None, note))
        await running.wait()
        call.cancel()
        await asyncio.to_thread(until, lambda: state_of(agent, tag) == "cancelled")
    until(
        lambda: trail(gateway, target=f"{server}.wait")[-1]["detail"].get("outcome") == "cancelled"
    )


def state_of(agent, tag):
    return agent.result("new.waiting")["structuredContent"].get(tag)


def test_a_notification_cancels_only_its_senders_call(gateway, agent):
    owner, stranger = Agent(gateway.url, gateway.key(), LEGACY), gateway.new_key()["key"]
    body, headers = owner.compose("tools/call", {"name": "old.wait", "arguments": {"tag": "mine"}})
    notice = {
        "jsonrpc": "2.0",
        "method": "notifications/cancelled",
        "params": {"requestId": body["id"]},
    }

    def post(message, key, session):
        given = headers | bearer(key) | {"mcp-session-id": session}
        return owner.http.post("/mcp", json=message, headers=given)

    with ThreadPoolExecutor() as threads:
        call = threads.submit(post, body, gateway.key(), "one")
        until(lambda: state_of(agent, "mine") == "running")
        assert post(notice, stranger, "one").status_code == 202
        assert post(notice, gateway.key(), "two").status_code == 202
        assert (state_of(agent, "mine"), call.done()) == ("running", False)
        assert post(notice, gateway.key(), "one").status_code == 202
        assert messages(call.result())[-1]["error"]["data"] == {"code": "cancelled"}
    until(lambda: state_of(agent, "mine") == "cancelled")


async def test_round_trips_pass_and_each_is_audited(gateway):
    async def fill_in(context, params):
        return ElicitResult(action="accept", content={"name": "Ada"})

    async with connect(gateway, "auto", elicitation_callback=fill_in) as client:
        assert "Ada" in (await client.call_tool(ASKS)).content[0].text
    details = [entry["detail"] for entry in trail(gateway, target=ASKS)[-6:]]
    assert [each["outcome"] for each in details[1::2]] == ["input_required"] * 2 + ["ok"]
    assert ["input_responses_sha256" in each for each in details[::2]] == [False, True, True]


def test_a_handshake_client_cannot_be_asked_for_input(gateway):
    response = Agent(gateway.url, gateway.key(), LEGACY).call(ASKS)
    assert MODERN in response.json()["error"]["message"]
    assert story(gateway, response) == ["tool.call", "input_required"]


@pytest.mark.parametrize("revision", REVISIONS[1:])
def test_each_handshake_revision_gets_what_it_can_read(gateway, revision):
    agent = Agent(gateway.url, gateway.key(), revision)
    hello = {"capabilities": {}, "clientInfo": {"name": "c", "version": "1"}}
    agreed = agent.post("initialize", hello | {"protocolVersion": revision}).json()["result"]
    assert agreed["protocolVersion"] == revision
    assert agent.result("new.test_simple_text") == {"content": [{"type": "text", "text": "plain"}]}
    kinds = {block["type"] for block in agent.result("everything.get-resource-links")["content"]}
    assert ("resource_link" in kinds) == (revision != "2025-03-26")


def test_a_stream_that_the_server_closes_is_resumed(agent):
    assert agent.result("old.hang_up")["content"][0]["text"] == "resumed"


def test_a_calls_audit_entries_name_the_caller_and_hold_no_arguments(gateway):
    gateway.admin.post("/admin/teams/a1/projects", json={"name": "p"})
    key = gateway.new_key(project="p")
    before = gateway.metric("tool_calls_total", team="a1", server="june", status="ok")
    response = Agent(gateway.url, key["key"]).call("june__echo", {"z": "private é", "a": [1]})
    assert list(json.loads(response.json()["result"]["content"][0]["text"])) == ["z", "a"]
    call, result = entries = trail(gateway, response)
    sent = '{"a":[1],"z":"private é"}'.encode()
    digest = {"arguments_sha256": hashlib.sha256(sent).hexdigest(), "arguments_bytes": len(sent)}
    assert (call["action"], call["detail"]) == ("tool.call", {"project": "p", **digest})
    assert (result["action"], result["detail"]["outcome"]) == ("tool.result", "ok")
    who = {(e["actor"], e["org"], e["team"], e["target"]) for e in entries}
    assert who == {(f"key:{key['id']}", "a", "a1", "june.echo")}
    assert "private" not in json.dumps(entries) + gateway.output()
    assert gateway.metric("tool_calls_total", team="a1", server="june", status="ok") == before + 1


def test_a_failed_tool_is_a_result(gateway, agent):
    response = agent.call("old.test_error_handling")
    assert response.json()["result"]["isError"] is True
    assert story(gateway, response) == ["tool.call", "tool_error"]


def test_the_manuals_snippet_with_the_manuals_command(gateway):
    page = (Path(__file__).parents[4] / "docs" / "mcp.md").read_text(encoding="utf-8")
    snippet = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    snippet = snippet.replace("https://llm.example.org", gateway.url).replace(
        "docs.search", "old.echo"
    )
    env = os.environ | {"FAIRGATE_KEY": gateway.key("a2"), "NO_PROXY": "*"}
    env |= {"FAIRGATE_URL": gateway.url, "FAIRGATE_TOKEN": MASTER_KEY}

    def run(*command):
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout

    run(*FAIRGATE, "teams", "tools", "set", "a2", "old.echo")
    assert "old.echo" in run(*FAIRGATE, "teams", "tools", "list", "a2")
    assert run(sys.executable, "-c", snippet) == "['old.echo']\n" + '{"query": "fair share"}\n'
    run(*FAIRGATE, "teams", "tools", "clear", "a2")
    assert Agent(gateway.url, gateway.key("a2")).tools() == {}
