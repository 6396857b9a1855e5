"""`fairgate eval`, through a real gateway to scripted models."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from click.testing import CliRunner

from fairgate.cli.eval import evaluate
from fairgate.toolkit.evals import client, limited
from tests.support.processes import FAIRGATE, Process, model_block
from tests.support.scripted import hang, http_answer, send
from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[3] / "examples" / "evals"
GOLDEN = json.loads((EXAMPLES / "golden.json").read_text())
CALL = {
    "type": "function",
    "id": "c",
    "function": {"name": "job_state", "arguments": '{"job":4411}'},
}
RIGHT = {
    "unit-conversion": "512",
    "reads-a-log": "It was GPU07.",
    "remembers-a-turn": "Heron",
    "keeps-non-ascii": "Tromsø 東京",
    "follows-the-system-prompt": "No.",
    "date-format": "2024-02-29",
    "extracts-json": '{"job": 4411, "gpus": 8}',
    "calls-a-tool": [CALL],
    "leaves-a-tool-alone": "Mercury",
}
BROKEN = RIGHT | dict.fromkeys(list(RIGHT)[3:], "Sorry.")
NASTY = "]]></failure>&\x00\x1b[2J\x9b\uffff\ud800\n::error::😀"


def completion(said):
    message = {"content": said} if isinstance(said, str) else {"content": None, "tool_calls": said}
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 1, "completion_tokens": 1}
    body = {"object": "chat.completion", "model": "served", "choices": [choice], "usage": usage}
    return send(http_answer(200, json.dumps(body).encode()))


def refusal(status, **error):
    return send(http_answer(status, json.dumps({"error": {"message": "no", **error}}).encode()))


def knows(upstream, answers):
    def script(connection):
        number = next(n for n, each in list(upstream.open.items()) if each is connection)
        asked = next(seen for seen in reversed(upstream.seen) if seen.connection == number).json()
        name = next(case["name"] for case in GOLDEN if case["messages"] == asked["messages"])
        completion(answers[name])(connection)

    upstream.always(script)


class Site:
    def __init__(self, lab):
        self.new, self.old = lab.scripted(), lab.scripted()
        self.gateway = lab.gateway(
            model_block("new", self.new.url) + model_block("old", self.old.url)
        )
        self.env = {"FAIRGATE_URL": self.gateway.url, "FAIRGATE_API_KEY": self.gateway.key()}

    def run(self, options="", **env):
        line = shlex.split(f"--cases evals/golden.json --model new --max-latency 1m {options}")
        return CliRunner().invoke(evaluate, line, env=self.env | env, catch_exceptions=False)


@pytest.fixture(scope="module")
def _site(module_lab):
    return Site(module_lab)


@pytest.fixture
def site(_site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(client, "FIRST_WAIT_SECONDS", 0.001)
    shutil.copytree(EXAMPLES, "evals")
    for upstream in (_site.new, _site.old):
        upstream.reset()
        knows(upstream, RIGHT)
    return _site


def only(*cases):
    Path("evals/golden.json").write_text(json.dumps(cases))


def junit(tag):
    """The names of the tests that have this child."""
    root = ElementTree.parse("eval.xml").getroot()
    names = [test.get("name") for test in root.iter("testcase") if test.find(tag) is not None]
    assert root.get(f"{tag}s") == str(len(names))
    return names


def test_the_gate_fails_on_a_planted_regression(site):
    good = site.run("--junit eval.xml")
    assert (good.exit_code, good.stdout.splitlines()[-1], junit("failure")) == (0, "OK", [])
    assert sum("tools" in seen.json() for seen in site.new.seen) == 2

    knows(site.new, RIGHT | {"date-format": "2024-03-01"})
    bad = site.run("--junit eval.xml")
    assert (bad.exit_code, junit("failure")) == (1, ["date-format", "pass rate"])
    assert "does not match /\\b2024-02-29\\b/\n        it was: 2024-03-01\n" in bad.stdout
    assert "88.8% (8 of 9)" in bad.stdout
    assert [site.run(f"--min-pass {rate}").exit_code for rate in (0.88, 0.89)] == [0, 1]


@pytest.mark.parametrize(
    ("new", "old", "verdict", "status"),
    [
        (BROKEN, RIGHT, "worse", 1),
        (RIGHT, BROKEN, "better", 0),
        (RIGHT, RIGHT | {"date-format": "?"}, "inconclusive", 0),
    ],
)
def test_a_baseline_is_a_model_or_a_kept_run(site, new, old, verdict, status):
    knows(site.new, new)
    knows(site.old, old)
    Path("kept.json").write_text(site.run("--model old --json").stdout, "utf-16")
    for baseline in ("old", "kept.json"):
        result = site.run(f"--baseline {baseline} --min-pass 0 --repeat 2 --json")
        assert (result.exit_code, json.loads(result.stdout)["comparison"]["verdict"]) == (
            status,
            verdict,
        )
        assert "95% interval" in result.stderr
    assert (len(site.new.seen), len(site.old.seen)) == (36, 27)


def test_a_kept_run_must_be_complete_and_of_these_cases(site):
    Path("kept.json").write_text(site.run("--json").stdout)
    Path("broken.json").write_text(site.run("--json --model none").stdout)
    assert "incomplete" in site.run("--baseline broken.json").stderr
    edited = GOLDEN[0] | {"expect_contains": ["5"]}
    only(edited, GOLDEN[1])
    assert "new or changed: unit-conversion\n" in site.run("--baseline kept.json").stdout
    only(edited)
    assert "has none of the cases" in site.run("--baseline kept.json").stderr


def test_a_slow_or_silent_model_fails(site):
    only(GOLDEN[0])
    site.new.will(send(lambda _: time.sleep(0.06), completion("512")), hang)
    slow = site.run("--max-latency 50ms")
    assert (slow.exit_code, slow.stdout.splitlines()[-1]) == (1, "FAILED: latency")
    silent = site.run("--timeout 1")
    assert (silent.exit_code, "did not come within 1 s" in silent.stdout) == (1, True)


def test_whatever_the_model_says_stays_text(site, lab):
    only(GOLDEN[0] | {"name": '<a b="\x01">'})
    fake = lab.scripted()
    fake.always(completion(NASTY + "x" * 100_000))
    result = site.run(f"--url {fake.url} --junit eval.xml --json")
    assert (result.exit_code, junit("failure")[0]) == (1, '<a b="\\x01">')
    assert all(line.isprintable() for line in result.output.split("\n"))
    assert "\n::" not in result.output
    kept = json.loads(result.stdout)["run"]["cases"][0]["attempts"][0]["answer"]
    assert (kept[: len(NASTY)], len(kept)) == (NASTY.replace("\ud800", "?"), 2000)
    assert "served gave 1 of the answers for new" in result.stderr


def test_requests_are_bounded_and_ask_for_no_cache(site, lab):
    only(GOLDEN[0])
    fake, together = lab.scripted(), threading.Barrier(3)
    fake.always(send(lambda _: together.wait(30), completion("512")))
    Path("key").write_text("fg-from-a-file\r\n")
    result = site.run(f"--url {fake.url}/v1/chat --key-file key --repeat 12 --concurrency 3")
    assert (result.exit_code, len({seen.connection for seen in fake.seen})) == (0, 3)
    assert {
        (s.path, s.headers["cache-control"], s.headers["authorization"]) for s in fake.seen
    } == {("/v1/chat/completions", "no-cache", "Bearer fg-from-a-file")}


@pytest.mark.parametrize(
    ("script", "status", "requests"),
    [
        (refusal(400), 1, 1),
        (refusal(400, param="model"), 3, 1),
        (refusal(429, code="insufficient_quota"), 3, 1),
        (refusal(429), 3, 4),
        (refusal(502), 3, 4),
        (send(close=True), 3, 4),
        (send(http_answer(200, b"<html>")), 3, 1),
        (send(http_answer(200, b'{"choices": []}')), 3, 1),
        (completion("512" + " " * client.MAX_ANSWER_BYTES), 1, 1),
    ],
)
def test_only_the_models_own_faults_fail_the_gate(site, lab, script, status, requests):
    only(GOLDEN[0])
    fake = lab.scripted()
    fake.always(script)
    result = site.run(f"--url {fake.url}")
    assert (result.exit_code, len(fake.seen)) == (status, requests)
    assert "Traceback" not in result.stderr


def test_a_hiccup_is_retried_and_an_outage_stops_the_run(site, lab):
    fake = lab.scripted()
    knows(fake, RIGHT)
    fake.will(refusal(503), send(close=True))
    assert site.run(f"--url {fake.url}").exit_code == 0
    fake.reset()
    fake.always(refusal(503))
    result = site.run(f"--url {fake.url} --min-pass 0 --concurrency 1")
    assert (result.exit_code, len(fake.seen)) == (3, 5 * 4)


def test_a_run_that_cannot_be_made_is_not_a_failed_gate(site):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for options, env, said in (
            (f"--url 127.0.0.1:{closed.getsockname()[1]}", {}, "cannot reach"),
            ("", {"FAIRGATE_API_KEY": "fg-wrong"}, "HTTP 401"),
            ("--baseline none", {}, "HTTP 404"),
        ):
            result = site.run(f"{options} --min-pass 0 --junit eval.xml", **env)
            assert (result.exit_code, junit("failure"), junit("error")[-1]) == (3, [], "run")
            assert said in result.stdout.splitlines()[-1]


def test_a_pathological_regex_spoils_only_its_case(site, monkeypatch):
    monkeypatch.setattr(limited, "CHECK_SECONDS", 0.1)
    only(GOLDEN[0] | {"expect_regex": ["(a+)+$"]}, GOLDEN[1])
    knows(site.new, RIGHT | {"unit-conversion": "a" * 60 + "!"})
    result = site.run("--junit eval.xml")
    assert (result.exit_code, junit("error")) == (3, ["unit-conversion", "run"])
    assert "expect_regex[0] took over" in result.stdout


@pytest.mark.parametrize(
    ("options", "env", "said"),
    [
        ("--cases none.json", {}, "no such file"),
        ("--baseline evals/golden.json", {}, "not the output of"),
        ("--baseline ''", {}, "--baseline"),
        ("--min-pass 90", {}, "from 0 to 1"),
        ("--min-pass nan", {}, "from 0 to 1"),
        ("--max-latency 10", {}, "duration"),
        ("--junit evals", {}, "Cannot write"),
        ("--junit evals/golden.json", {}, "overwrite"),
        ("--key-file none.key", {}, "none.key"),
        ("", {"FAIRGATE_API_KEY": None}, "FAIRGATE_API_KEY"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(site, options, env, said):
    result = site.run(options, **env)
    assert (result.exit_code, site.new.seen) == (2, [])
    assert said in result.stderr


def test_an_interrupted_run_is_not_a_failed_gate(site, lab):
    site.new.always(hang)
    command = [*FAIRGATE, "eval", "--cases=evals/golden.json", "--model=new"]

    def heed_interrupts():  # a shell starts background jobs with them ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    options = {"env": os.environ | site.env, "preexec_fn": heed_interrupts}
    run = lab.own(Process(command, lab.path("eval.log"), **options))
    until(lambda: site.new.seen or run.process.poll() is not None, "a request", 60)
    run.process.send_signal(signal.SIGINT)
    assert run.process.wait(30) == 3, run.output()


@pytest.mark.parametrize(("answers", "status"), [(RIGHT, 0), (BROKEN, 1)])
def test_the_ci_recipe(site, answers, status):
    steps = yaml.safe_load((EXAMPLES / "github-workflow.yml").read_text())["jobs"]["eval"]["steps"]
    *_, gate, upload = steps
    settings = {
        "${{ vars.FAIRGATE_URL }}": site.gateway.url,
        "${{ secrets.FAIRGATE_API_KEY }}": site.gateway.key(),
        "${{ vars.EVAL_MODEL }}": "new",
        "${{ vars.EVAL_BASELINE }}": "old",
    }
    env = os.environ | {name: settings[value] for name, value in gate["env"].items()}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    knows(site.new, answers)
    done = subprocess.run(["bash", "-ec", gate["run"]], env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert all(Path(name).stat().st_size for name in upload["with"]["path"].split())
    assert ("baseline" in junit("failure")) == bool(status)
