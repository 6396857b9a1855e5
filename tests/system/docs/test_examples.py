"""The configurations in examples/, with the commands in their headers, on local servers."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.exporting import logged
from tests.support.processes import Gateway
from tests.support.scripted import http_answer, replay, send
from tests.support.tool_servers import Agent, Puppet, listed
from tests.support.wire import CHAT, body_for

ROOT = Path(__file__).parents[3]
SECRET = "ghp_" + "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7cF0iL3oR6"
NODE = "http://node-1.cluster.example:8000"


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-providers-key")
    monkeypatch.setenv("DOCS_TOKEN", "the-tool-servers-token")
    for name in ("FAIRGATE_URL", "FAIRGATE_TOKEN"):
        monkeypatch.delenv(name, raising=False)


class Example:
    """A copy that has passed the first group of commands in its header."""

    def __init__(self, lab, name):
        self._lab, self._file = lab, lab.folder / name
        self._text = (ROOT / "examples" / name).read_text("utf-8")
        self._file.write_text(self._text)
        self._groups = iter(re.findall(r"(?m)(?:^#   .*\n?)+", self._text.partition("\n\n")[0]))
        assert f"{name}: OK" in self.run_next_commands()

    def run_next_commands(self):
        script = re.sub(r"(?m)^#", "", next(self._groups))
        done = subprocess.run(
            ["sh", "-ec", script], cwd=self._lab.folder, capture_output=True, text=True, check=False
        )
        assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr
        return done.stdout

    def serve(self, servers):
        """Each of its URLs must have a local server to stand in."""
        text = re.sub(r'https?://[^"]+', lambda url: servers[url[0]].url, self._text)
        self._file.write_text(text.replace("127.0.0.1:8080", "127.0.0.1:0"))
        gateway = self._lab.own(Gateway(self._file))
        master = (self._lab.folder / ".fairgate" / "master.key").read_text().strip()
        gateway.admin.headers["authorization"] = f"Bearer {master}"
        return gateway


def test_the_shared_cluster_example_makes_its_engine_key(lab):
    Example(lab, "gateway.hcl")
    assert (lab.folder / ".fairgate" / "vllm.key").exists()


def test_only_the_team_that_was_allowed_falls_back(lab):
    node, provider = lab.scripted(), lab.scripted()
    node.always(send(http_answer(503, b"{}")))
    provider.always(replay("messages"))
    example = Example(lab, "hosted-fallback.hcl")
    gateway = example.serve({NODE: node, "https://api.anthropic.com": provider})
    example.run_next_commands()
    body = body_for(CHAT, model="qwen")
    assert (gateway.post(CHAT, body, gateway.key("clinic")).status_code, provider.seen) == (503, [])
    assert gateway.post(CHAT, body, gateway.key("robotics")).json()["model"] == "claude"
    assert provider.seen[0].headers["x-api-key"] == "the-providers-key"


def test_neither_the_model_nor_the_tool_gets_a_secret(lab, request):
    node, tools = lab.scripted(), Puppet()
    request.addfinalizer(tools.close)
    tools.tools = [listed("search"), listed("delete")]
    example = Example(lab, "guarded-tools.hcl")
    gateway = example.serve({NODE: node, "https://mcp.cluster.example/mcp": tools})
    example.run_next_commands()
    key = gateway.key("robotics")
    gateway.post(CHAT, body_for(CHAT, SECRET, model="qwen"), key)
    assert node.seen[0].json()["messages"][0]["content"] == "[TOKEN]"
    agent = Agent(gateway.url, key)
    assert list(agent.tools()) == ["docs__search"]
    agent.result("docs__search", {"query": SECRET})
    assert tools.requests("tools/call")[0].json()["params"]["arguments"] == {"query": "[TOKEN]"}


def test_the_export_verifies_and_has_the_request(lab):
    example = Example(lab, "audit-export.hcl")
    gateway = example.serve({NODE: lab.scripted()})
    gateway.post(CHAT, body_for(CHAT, model="qwen"), gateway.key("robotics"))
    gateway.stop()
    assert "INTACT" in example.run_next_commands()
    [line] = logged(lab.folder / "archive" / "requests")
    assert (line["team"], line["status"], "content" in line) == ("robotics", 200, False)


def test_some_test_names_each_example():
    tests = "".join(path.read_text("utf-8") for path in (ROOT / "tests").rglob("test_*.py"))
    files = [path for path in (ROOT / "examples").rglob("*.*") if ".fairgate" not in path.parts]
    shipped = {path.name for path in files if path.suffix not in (".html", ".pub")}
    assert {name for name in shipped if name not in tests} == set()
