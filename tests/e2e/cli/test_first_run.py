"""The commands that a new user types."""

import csv
import io
import os
import re
import socket
import stat
import subprocess
import sys

import click
import psutil
import pytest

from fairgate.cli import quickstart
from fairgate.cli.admin.target import find_local
from tests.support.processes import ENGINE_KEY, FAIRGATE, Process, bearer, client, free_port
from tests.support.scripted import http_answer, send
from tests.support.wire import CHAT, body_for

ANY_PORT = "--listen=127.0.0.1:0"


def start(lab, *arguments, command=FAIRGATE):
    env = os.environ | {"ENGINE_KEY": ENGINE_KEY}
    return lab.own(Process([*command, *arguments], lab.path("out.log"), cwd=lab.folder, env=env))


def run(lab, *arguments, command=FAIRGATE):
    return subprocess.run(
        [*command, *arguments], cwd=lab.folder, capture_output=True, text=True, timeout=60
    )


def looking_at(*urls):
    """The command, with the usual ports swapped for this test's own."""
    swap = f"from fairgate.cli import main, quickstart; quickstart.USUAL_URLS = {urls!r}; main()"
    return [sys.executable, "-c", swap]


def paste(output, title):
    lines = re.search(rf"# {title}\n(.*?)\n\n", output, re.DOTALL)[1]
    # The tests' environment already has the SDK.
    lines = lines.replace("uv run --with openai python", sys.executable)
    return subprocess.run(["bash", "-c", lines], capture_output=True, text=True, check=True).stdout


def test_the_demo_shows_borrowing_and_a_return_and_its_lines_work(lab):
    demo = start(lab, "demo", ANY_PORT)
    demo.wait_for(r"university: +0 own.*institute: +3 own, 13 borrowed")
    output = demo.output()
    assert "SIMULATED" in output
    assert re.search(r"university +81.25% +fg-.*\ninstitute +18.75% +fg-", output)
    assert "simulated engine" in paste(output, "curl")
    assert "simulated engine" in paste(output, "OpenAI SDK")
    assert "university,nlp-lab," in paste(output, "Who used what")
    agent = dict(re.findall(r"(ANTHROPIC_\w+)=(\S+)", output))
    body = body_for("/v1/messages", model=agent["ANTHROPIC_MODEL"])
    answer = client(agent["ANTHROPIC_BASE_URL"]).post(
        "/v1/messages?beta=true", json=body, headers=bearer(agent["ANTHROPIC_AUTH_TOKEN"])
    )
    assert answer.status_code == 200
    demo.wait_for(r"university: +1[23] own.*institute: +3 own, +[01] borrowed")
    children = psutil.Process(demo.process.pid).children()
    assert demo.stop() == 0
    assert children
    assert not any(child.is_running() for child in children)
    assert "Traceback" not in demo.output()
    assert not (lab.folder / ".fairgate").exists()


def test_serve_with_no_file_makes_its_secrets_and_keeps_them(lab):
    engine = lab.engine("--model=second")
    arguments = ["serve", ANY_PORT, "--upstream", f"{engine.url}/v1"]
    assert "--upstream-key-file" in run(lab, *arguments).stderr
    arguments += ["--upstream-key-file", "env:ENGINE_KEY"]
    first = start(lab, *arguments)
    key = first.wait_for(r"First key: (fg-\S+)[\s\S]*claude\n")[1]
    assert "simulated engine" in paste(first.output(), "curl")
    salt = engine.last_request()["body"]["cache_salt"]
    state = lab.folder / ".fairgate"
    secrets = {path: path.read_bytes() for path in state.glob("*.key")}
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
    assert len(secrets) == 3
    assert first.stop() == 0

    second = start(lab, *arguments)
    http = client(second.wait_for_url(), headers=bearer(key))
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["second", "served"]
    assert http.post(CHAT, json=body_for(CHAT, model="served")).is_success
    assert engine.last_request()["body"]["cache_salt"] == salt
    assert second.stop() == 0
    assert key not in second.output()
    assert {path: path.read_bytes() for path in secrets} == secrets
    assert [row["requests"] for row in csv.DictReader(io.StringIO(run(lab, "export").stdout))] == [
        "2"
    ]


def test_bare_serve_prefers_the_file_that_init_wrote(lab):
    upstream = lab.scripted()
    assert run(lab, "init", "--upstream", upstream.url, "--model", "mine").returncode == 0
    http = client(start(lab, "serve", ANY_PORT).wait_for_url())
    master = bearer((lab.folder / ".fairgate" / "master.key").read_text().strip())
    pool = http.get("/admin/fairshare", headers=master).json()["pools"][0]
    assert [org["share"] for org in pool["orgs"]] == [0.8125, 0.1875]
    assert find_local(lab.folder / "gateway.hcl", None).url == http.base_url  # not the file's


def test_admin_commands_follow_a_gateway_for_as_long_as_it_runs(lab):
    upstream, state = lab.scripted(), lab.folder / ".fairgate"
    upstream.gets = {"/v1/models": http_answer(200, b'{"data":[{"id":"m","owned_by":"vllm"}]}')}
    arguments = ["serve", ANY_PORT, "--upstream", upstream.url]
    killed = start(lab, *arguments)
    url = killed.wait_for_url()
    assert find_local(None, state).url == url
    assert "master" in run(lab, "whoami").stdout
    killed.kill()
    (stale,) = state.glob("gateway-*")
    with pytest.raises(click.ClickException, match="No gateway is running"):
        find_local(None, state)

    stopped = start(lab, *arguments)
    url = stopped.wait_for_url()
    assert find_local(None, state).url == url
    assert not stale.exists()
    assert stopped.stop() == 0
    assert not list(state.glob("gateway-*"))


def test_bare_serve_finds_a_local_ollama(lab):
    assert quickstart.USUAL_URLS == ("http://127.0.0.1:8000", "http://127.0.0.1:11434")
    ollama = lab.scripted()
    listing = b'{"object":"list","data":[{"id":"qwen3:4b","object":"model","owned_by":"library"}]}'
    ollama.gets = {"/v1/models": http_answer(200, listing), "/api/tags": http_answer(200, b"{}")}
    ollama.gets["/api/version"] = http_answer(200, b'{"version":"0.24.0"}')
    answer = b'{"message":{"role":"assistant","content":"Hi"},"done":true,"done_reason":"stop"}'
    ollama.always(send(http_answer(200, answer)))
    command = looking_at(f"http://127.0.0.1:{free_port()}", ollama.url)
    gateway = start(lab, "serve", ANY_PORT, command=command)
    key = gateway.wait_for(r"First key: (fg-\S+) ")[1]
    http = client(gateway.wait_for_url(), headers=bearer(key))
    assert http.post(CHAT, json=body_for(CHAT, model="qwen3:4b")).is_success
    assert (ollama.seen[0].path, ollama.seen[0].json()["truncate"]) == ("/api/chat", False)


def test_bare_serve_with_nothing_to_serve_says_what_to_do(lab):
    result = run(lab, "serve", command=looking_at(f"http://127.0.0.1:{free_port()}"))
    assert result.returncode == 1
    assert all(hint in result.stderr for hint in ("--upstream", "fairgate init", "fairgate demo"))
    assert not (lab.folder / ".fairgate").exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--upstream", "127.0.0.1:{free}"], "could not be reached"),
        (["--upstream", "ftp://127.0.0.1"], "http"),
        (["-c", "missing.hcl"], "missing.hcl"),
        (["-c", "gateway.hcl", "--upstream", "127.0.0.1:{free}"], "without a file"),
        (["-c", "gateway.hcl", "--listen", "127.0.0.1:{busy}"], "--listen"),
    ],
)
def test_serve_explains_what_stops_it(lab, arguments, said):
    run(lab, "init", "--upstream", f"http://127.0.0.1:{free_port()}")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        ports = {"free": free_port(), "busy": busy.getsockname()[1]}
        result = run(lab, "serve", *(argument.format(**ports) for argument in arguments))
    assert result.returncode != 0
    assert said in result.stderr
    assert "Traceback" not in result.stderr


def test_help_imports_nothing_heavy():
    probe = "import sys, fairgate.cli; print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", probe], capture_output=True, text=True
    ).stdout.split()
    assert "click" in modules
    assert not {"sanic", "httpx", "hcl2", "asyncpg", "rich"} & set(modules)
