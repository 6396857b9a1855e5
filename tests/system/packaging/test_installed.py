"""The last commit as users get it: installed outside the checkout, on the newest dependencies."""

import itertools
import os
import re
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.exporting import logged
from tests.support.processes import (
    Process,
    bearer,
    client,
    model_block,
    write_config,
)
from tests.support.tool_servers import Agent, Puppet
from tests.support.wire import CHAT, body_for

pytestmark = pytest.mark.skipif(
    not os.environ.get("FAIRGATE_TEST_WHEEL"), reason="run by `just check-wheel`"
)

ROOT = Path(__file__).parents[3]
PYTHONS = os.environ.get("FAIRGATE_TEST_PYTHONS", "3.11 3.13").split()
WAYS = list(itertools.product(PYTHONS, ["wheel", "git"], ["", "[all]"]))
ANY_PORT = "--listen=127.0.0.1:0"
SIDECARS = """
guardrail "pii" {
  type    = "pii"
  teams   = ["a1"]
  timeout = "60s"
}
export "archive" {
  kind = "file"
  path = "archive"
}
logging "a1" {
  teams       = ["a1"]
  destination = "archive"
}
mcp_server "docs" { url = "%s" }
"""


def run(*command, cwd, status=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


class Installed:
    def __init__(self, folder, extras):
        self.command, self.has_extras = folder / "bin" / "fairgate", bool(extras)

    def start(self, lab, *arguments):
        log = lab.path("out.log")
        return lab.own(Process([self.command, *arguments], log, cwd=lab.folder))

    def run(self, lab, *arguments, status=0):
        return run(self.command, *arguments, cwd=lab.folder, status=status)

    def new_key(self, lab, *options):
        return re.search(r"(?m)^fg-\S+$", self.run(lab, "keys", "create", "--team=a1", *options))[0]


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "FAIRGATE_URL", "FAIRGATE_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder, cwd=folder)
    run("uv", "build", cwd=folder)  # makes the wheel from the sdist, which proves both
    return folder


@pytest.fixture(
    scope="module", params=WAYS, ids=lambda way: f"{Path(way[0]).name}-{way[1]}{way[2]}"
)
def installed(request, clone, tmp_path_factory):
    python, source, extras = request.param
    [wheel] = clone.glob("dist/*.whl")
    url = wheel.as_uri() if source == "wheel" else f"git+{clone.as_uri()}"
    folder = tmp_path_factory.mktemp("venv")
    run("uv", "venv", "--python", python, folder, cwd=folder)
    run("uv", "pip", "install", "--python", folder, f"fairgate{extras} @ {url}", cwd=folder)
    return Installed(folder, extras)


def test_the_archives_hold_the_committed_files_and_no_others(clone):
    committed = set(run("git", "ls-files", cwd=clone).splitlines())
    [wheel], [sdist] = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as source, zipfile.ZipFile(wheel) as built:
        assert {name.partition("/")[2] for name in source.getnames()} - committed == {"PKG-INFO"}
        shipped = {name for name in built.namelist() if ".dist-info/" not in name}
    parts = [name.partition("/") for name in committed]
    packaged = {rest for top, _, rest in parts if top in ("gateway", "sidecars")}
    assert shipped == packaged


def test_the_demo_and_its_console(installed, lab):
    demo = installed.start(lab, "demo", ANY_PORT, "--no-traffic")
    url, ticket = demo.wait_for(r"(http\S+)/ui/signin\?ticket=(\S+)\n", 180).groups()
    agent = dict(re.findall(r"(ANTHROPIC_\w+)=(\S+)", demo.output()))
    http, body = client(url), body_for(CHAT, model=agent["ANTHROPIC_MODEL"])
    assert http.post(CHAT, json=body, headers=bearer(agent["ANTHROPIC_AUTH_TOKEN"])).is_success
    page = http.post("/ui/signin", data={"ticket": ticket}, follow_redirects=True).text
    assert "university" in page
    style = http.get(re.search(r'rel="stylesheet" href="(.*?)"', page)[1])
    assert (style.status_code, style.headers["content-type"][:8]) == (200, "text/css")
    assert (demo.stop(), "Traceback" in demo.output()) == (0, False)


def test_the_scheduler_class_is_written_out(installed, lab, clone):
    installed.run(lab, "vllm-plugin")
    name = "fairgate_scheduler.py"
    assert (lab.folder / name).read_bytes() == (clone / "deploy" / "vllm" / name).read_bytes()


def test_the_installed_gateway_migrates_and_serves_with_limits_in_valkey(installed, lab, valkey):
    write_config(lab.folder, model_block("m", lab.scripted().url) + valkey.block())
    installed.run(lab, "migrate")
    installed.run(lab, "migrate", "--check")
    gateway = installed.start(lab, "serve")
    http = client(gateway.wait_for_url(), headers=bearer(installed.new_key(lab, "--rpm=1")))
    installed.run(lab, "budgets", "set", "team", "a1", "5")
    assert [http.post(CHAT, json=body_for(CHAT)).status_code for _ in range(2)] == [200, 429]
    assert http.get("/healthz").json()["status"] == "ok"  # not counting alone
    assert (gateway.stop(), "Traceback" in gateway.output()) == (0, False)


def test_sidecars_work_or_their_extras_are_named(installed, lab, request):
    node, tools = lab.scripted(), Puppet()
    request.addfinalizer(tools.close)
    write_config(lab.folder, model_block("m", node.url) + SIDECARS % tools.url)
    if not installed.has_extras:
        said = installed.run(lab, "serve", status=1)
        assert set(re.findall(r'install "\.\[(\w+)\]"', said)) == {"exporter", "guardrails", "mcp"}
        return
    gateway = installed.start(lab, "serve")
    url, key = gateway.wait_for_url(), installed.new_key(lab)
    installed.run(lab, "teams", "tools", "set", "a1", "docs.*")
    body = body_for(CHAT, "Mail bob@example.org")
    answer = client(url).post(CHAT, json=body, headers=bearer(key))
    assert answer.is_success, answer.text
    assert node.seen[0].json()["messages"][0]["content"] == "Mail [EMAIL]"
    assert list(Agent(url, key).tools()) == ["docs.t"]
    assert (gateway.stop(), "Traceback" in gateway.output()) == (0, False)
    assert 200 in [line["status"] for line in logged(lab.folder / "archive" / "requests")]
