"""What the agents really send, recorded as the test runs, then sent to a real vLLM."""

import json

import pytest

from tests.support import tool_servers
from tests.support.processes import bearer, model_block
from tests.support.providers.base import Fake, Reply
from tests.support.scripted import Seen
from tests.support.vllm import RealVllm, only_on_vllm
from tests.system.agents.site import CODEX_MODEL

pytestmark = only_on_vllm
_PROSE = {"text", "content", "description", "instructions", "output", "system", "definition"}
_CLIENT_HEADERS = ("anthropic-", "x-claude-", "x-codex-", "mcp-", "accept", "content-type")


class Tap(Fake):
    """Stands before the gateway, and keeps the requests."""

    def __init__(self, gateway):
        super().__init__()
        self._http = gateway.http

    def respond(self, path, headers, body=None):
        own = {name: v for name, v in headers.items() if name.startswith(_CLIENT_HEADERS)}
        if body and path.startswith("/v1/"):
            self.seen.append(Seen(path, own, body, 0))
        own = own | {"authorization": headers.get("authorization", "Bearer none")}
        answer = self._http.request("POST" if body else "GET", path, headers=own, content=body)
        kind = {"content-type": answer.headers.get("content-type", "text/plain")}
        return Reply([answer.content] if answer.content else [], answer.status_code, kind)


def shortened(node, name=""):
    if isinstance(node, dict):
        return {key: shortened(value, key) for key, value in node.items()}
    if isinstance(node, list):
        return [shortened(item, name) for item in node]
    return node[:40] if name in _PROSE and isinstance(node, str) else node


@pytest.fixture(scope="module")
def real(module_lab):
    engine = module_lab.own(RealVllm(module_lab.path("vllm.log")))
    return module_lab.gateway(model_block("real", engine.url, settings="max_tokens = 8"))


@pytest.mark.parametrize(
    ("name", "model"), [("claude", "vllm"), ("codex", "vllm"), ("codex", CODEX_MODEL)]
)
def test_real_requests_are_served(site, real, name, model):
    site.tools.tools = [tool_servers.listed("search", annotations={"readOnlyHint": True})]
    with Tap(site.gateway) as tap:
        agent = site.agent(name, tap.url)
        agent.connect_tools()
        steps = [agent.writing("note.txt", "hi")]
        if name == "claude":
            steps += [("ToolSearch", {"query": "docs search"}), ("docs_search", {})]
        elif model == CODEX_MODEL:
            patch = "*** Begin Patch\n*** Add File: b.txt\n+b\n*** End Patch\n"
            steps.append(("apply_patch", {"input": patch}))
        else:
            steps.append(("docs_search", {}))
        site.upstream("vllm", *steps)
        agent.ask(model, "Write the note.")
    assert len(tap.seen) == len(steps) + 1
    for seen in (tap.seen[0], tap.seen[-1]):
        body = shortened(seen.json()) | {"model": "real"}
        body |= {"max_output_tokens": 8} if name == "codex" else {}
        answer = real.http.post(seen.path, json=body, headers=seen.headers | bearer(real.key()))
        assert answer.status_code == 200, answer.text
        last = json.loads(answer.text.rpartition("data: ")[2])
        assert last["type"] in ("message_stop", "response.completed", "response.incomplete"), last
    real.assert_nothing_held()
