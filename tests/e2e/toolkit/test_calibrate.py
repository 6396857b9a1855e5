"""`fairgate calibrate`, against engines whose limits are known."""

import json
import subprocess

import pytest

from tests.support import scripted
from tests.support.processes import ENGINE_KEY, FAIRGATE, free_port, model_block, write_config
from tests.support.waiting import until

# Slow enough that a starved test machine still gets many looks at each wave.
PACE = "--step-seconds=0.005"
SIZES = ("--prompt-tokens=200", "--output-tokens=160")


@pytest.fixture(scope="module")
def three_slots(module_lab):
    return module_lab.engine("--slots=3", PACE)


def run(lab, models, *flags):
    config = write_config(lab.path("config"), models)
    command = [*FAIRGATE, "calibrate", "-c", config, *SIZES, *flags]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    assert ENGINE_KEY not in done.stdout + done.stderr
    return done


def measure(lab, models, *flags):
    done = run(lab, models, "--json", *flags)
    report = json.loads(done.stdout)
    assert done.returncode == int(not report["ok"])
    [pool] = report["pools"]
    return pool


def assert_idle(engine):
    until(lambda: not ((state := engine.state())["running"] or state["waiting"]), "an idle engine")


def test_slots_as_the_limit_with_one_engine_behind_two_models(lab, three_slots):
    url = three_slots.url
    before = len(three_slots.http.get("/sim/requests").json())
    done = run(lab, model_block("m", url) + model_block("n", url))

    assert_idle(three_slots)
    assert done.returncode == 0
    assert f"{url} (m, n)" in done.stderr
    assert f"{url}: 3 requests at once; its slots" in done.stdout
    assert done.stdout.endswith('\n# in pool "gpus"\ncapacity = 3\n')
    _, *wave = [seen["body"] for seen in three_slots.http.get("/sim/requests").json()[before:]]
    assert [(len(body["prompt"]), body["max_tokens"]) for body in wave] == [(200, 160)] * 4
    assert min(body["priority"] for body in wave) > 100_000
    assert 'hits_total{engine="0",model_name="served"} 0.0' in three_slots.http.get("/metrics").text


def test_discovered_engines_give_the_figure_for_their_block(lab, three_slots):
    (folder := lab.path("jobs")).mkdir()
    (folder / "job-1").write_text(three_slots.url)
    block = f'discover {{\nfolder = "{folder}"\nnetworks = ["127.0.0.0/8"]\ncapacity = 9\n}}'
    done = run(lab, model_block("m", settings=block))
    assert done.stdout.endswith('\n# in model "m", discover\ncapacity = 3\n')
    assert "more upstreams may come" in done.stdout

    (folder / "job-1").unlink()
    pool = measure(lab, model_block("m", settings=block))
    assert pool["capacity"] is None
    assert "no upstream" in pool["engines"][0]["problem"]


def test_kv_blocks_as_the_limit(lab):
    # Eleven prompts fit, but a whole request takes 23 blocks.
    engine = lab.engine("--slots=64", "--kv-blocks=144", PACE)
    pool = measure(lab, model_block("m", engine.url))
    assert_idle(engine)
    assert (pool["capacity"], pool["engines"][0]["limit"]) == (6, "kv_blocks")


def test_unequal_engines_get_a_line_each_and_waiting_for_prefill_is_no_limit(lab, three_slots):
    # It reads a prompt in about four steps, so most of a wave waits at first.
    engine = lab.engine("--slots=10", "--token-budget=64", PACE)
    done = run(lab, model_block("m", three_slots.url, engine.url))
    assert_idle(engine)
    assert f"{engine.url}: 10 requests at once; its slots" in done.stdout
    assert done.stdout.splitlines()[-6:] == [
        '# in pool "gpus"',
        "capacity = 13",
        '# in model "m", upstream "u0"',
        "capacity = 3",
        '# in model "m", upstream "u1"',
        "capacity = 10",
    ]


def test_the_bound_on_concurrency_is_kept(lab):
    engine = lab.engine(PACE)
    other = 'pool "other" { capacity = 1 }\n' + model_block("o", engine.url, pool="other")
    flags = "--pool=gpus", "--max-concurrency=5"
    done = run(lab, model_block("m", engine.url) + other, *flags)
    assert_idle(engine)
    assert "5 requests at once; it met no limit" in done.stdout
    assert 'It also serves "other"' in done.stdout
    assert done.stdout.endswith('# in pool "gpus" (a lower bound)\ncapacity = 5\n')


def test_engines_that_cannot_be_measured_leave_the_pool_without_a_figure(lab, three_slots):
    unmetered, hosted = lab.scripted(), lab.scripted()
    unmetered.gets["/v1/models"] = scripted.http_answer(200, b'{"data": [{"id": "served"}]}')
    dead = f"http://127.0.0.1:{free_port()}"
    models = model_block("m", three_slots.url, unmetered.url, dead)
    models += model_block("h", hosted.url, upstream='kind = "openai"')
    body = {"prompt": "hello", "max_tokens": 200_000, "ignore_eos": True, "stream": True}
    with three_slots.http.stream("POST", "/v1/completions", json=body):
        pool = measure(lab, models)

    assert_idle(three_slots)
    assert pool["capacity"] is None
    reasons = ["busy with 1 other request", "no vLLM metrics", "could not be reached", "not a vLLM"]
    for engine, reason in zip(pool["engines"], reasons, strict=True):
        assert reason in engine["problem"]
    assert (len(unmetered.seen), hosted.seen) == (1, [])


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--prompt-tokens=300000"], 1, "exceeds its context of 262,144"),
        (["--output-tokens=100000", "--timeout=1"], 1, "no limit was found within 1 s"),
        (["--pool=gpu"], 2, "the pools are: gpus"),
    ],
)
def test_refusals_say_what_to_change(lab, three_slots, flags, status, words):
    done = run(lab, model_block("m", three_slots.url), *flags)
    assert_idle(three_slots)
    assert done.returncode == status
    assert words in done.stdout + done.stderr
    assert "capacity =" not in done.stdout
