"""The README's commands, as they are written there."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.processes import FAIRGATE, Process, bearer, client
from tests.support.wire import CHAT, body_for

ROOT = Path(__file__).parents[3]
TRY_IT, NO_FILE, WITH_A_FILE, DAILY = (
    [line.partition("  #")[0].strip() for line in block.splitlines()]
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
)


def command(line, engine):
    words = shlex.split(line.replace("http://gpu01:8000", engine))
    assert words[:3] == ["uv", "run", "fairgate"]
    return [*FAIRGATE, *words[3:], *(["--listen=127.0.0.1:0"] if "serve" in words else [])]


def serve(lab, line, engine):
    return lab.own(Process(command(line, engine), lab.path("serve.log"), cwd=lab.folder))


def run(lab, line, engine):
    done = subprocess.run(
        command(line, engine), cwd=lab.folder, capture_output=True, text=True, input="y\n"
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ask(gateway, key):
    http = client(gateway.wait_for_url(), headers=bearer(key))
    return http.post(CHAT, json=body_for(CHAT, model="my-model")).status_code


def open_engine(lab):
    command = [sys.executable, "-m", "fairgate", "engine", "--port=0", "--model=my-model"]
    engine = lab.own(Process([*command, "--step-seconds=0.002", "--reclaim"], lab.path("sim.log")))
    return engine.wait_for_url()


def test_the_first_commands_are_those_that_ci_and_the_first_run_tests_use():
    assert TRY_IT[0] == "pip install uv && uv run fairgate demo"
    assert TRY_IT[1:] == (ROOT / ".ci" / "run").read_text().splitlines()[-1:]


def test_serving_without_a_file(lab):
    (line,) = NO_FILE
    gateway = serve(lab, line, open_engine(lab))
    assert ask(gateway, gateway.wait_for(r"First key: (fg-\S+)")[1]) == 200


def test_from_init_to_the_console(lab):
    engine = open_engine(lab)
    (init, doctor, start), (create, spend, console) = WITH_A_FILE, DAILY
    run(lab, init, engine)
    assert "my-model" in run(lab, doctor, engine)
    gateway = serve(lab, start, engine)
    url = gateway.wait_for_url()
    assert ask(gateway, run(lab, create, engine).strip()) == 200
    assert "lab-b" in run(lab, spend, engine)
    link = re.search(rf"{url}/ui/\S+", run(lab, console, engine))[0]
    assert client(url).get(link).status_code == 200
