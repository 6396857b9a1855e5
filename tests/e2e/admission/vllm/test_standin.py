"""The class on vLLM's real scheduler and cache classes, under random loads and without a model.

This pins the stand-in that CI uses, and reaches what an engine on a CPU cannot: asynchronous
scheduling, and the caches of other kinds of model.

To try another version of vLLM, unpack its wheel and name the folder in FAIRGATE_TEST_VLLM_PATH.
Like PYTHONPATH, that can list more folders, for packages that the version needs.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.e2e.admission.vllm import standin
from tests.e2e.admission.vllm.rig import SETUPS, Rig, Setup, replay
from tests.support import vllm

pytestmark = vllm.only_on_vllm

SEEDS = int(os.environ.get("FAIRGATE_TEST_VLLM_SEEDS", "20"))
SLOW_SHARES = {"slots": 8, "labelled": True, "token_seconds": 0.004, "overlap": True}
BEYOND_THE_STANDIN = {
    "drafts": Setup(slots=5, blocks=36, drafts=3),
    "drafts, overlapped": Setup(slots=5, blocks=36, drafts=3, overlap=True),
    "offloading": Setup(slots=5, blocks=24, offloading=True),
    "offloading, overlapped": Setup(slots=5, blocks=24, offloading=True, overlap=True),
    "offloading, two slots": Setup(
        slots=2, blocks=16, offloading=True, overlap=True, labelled=True
    ),
    "offloading, limited": Setup(slots=5, blocks=24, offloading=True, loads_per_step=1),
    "offloading, drafts": Setup(slots=5, blocks=24, offloading=True, drafts=3, labelled=True),
    "offloading, whole prompts": Setup(
        slots=5, blocks=24, budget=256, offloading=True, chunked=False, labelled=True
    ),
    "offloading, LoRA": Setup(slots=5, blocks=24, offloading=True, loras=1, labelled=True),
    "offloading, shares": Setup(blocks=24, offloading=True, **SLOW_SHARES),
    "offloading, sliding window": Setup(
        blocks=48, offloading=True, second_cache="sliding window", **SLOW_SHARES
    ),
    "offloading, Mamba": Setup(blocks=36, offloading=True, second_cache="Mamba", **SLOW_SHARES),
}
for cache, blocks in {
    "sliding window": 56,
    "replayed window": 56,
    "draft window": 44,
    "chunked attention": 56,
    "ring": 40,
    "pooled tail": 40,
    "R-SWA": 64,
    "sink": 64,
    "Mamba": 48,
}.items():
    BEYOND_THE_STANDIN[cache] = Setup(slots=8, blocks=blocks, second_cache=cache)
    BEYOND_THE_STANDIN[f"{cache}, shares"] = Setup(blocks=blocks, second_cache=cache, **SLOW_SHARES)
ALL = SETUPS | BEYOND_THE_STANDIN


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    results = tmp_path_factory.mktemp("genuine") / "steps.json"
    wanted = {"seeds": SEEDS, "setups": {name: vars(setup) for name, setup in ALL.items()}}
    settings = {
        "PYTHONPATH": os.environ.get("FAIRGATE_TEST_VLLM_PATH", ""),
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_TARGET_DEVICE": "cpu",  # also for a wheel that was built for GPUs
    }
    subprocess.run(
        [vllm.python(), "-m", "tests.e2e.admission.vllm.genuine", results],
        input=json.dumps(wanted).encode(),
        cwd=Path(__file__).parents[4],
        env=os.environ | vllm.QUIET_AND_LOCAL | settings,
        check=True,
    )
    return json.loads(results.read_text())


@pytest.fixture
def genuine(replayed, name):
    result = replayed[name]
    if "missing" in result:
        pytest.skip(f"this version has no {result['missing']}")
    if "error" in result:
        pytest.fail(result["error"], pytrace=False)
    return result


@pytest.mark.parametrize("name", SETUPS)
def test_the_standin_takes_the_same_steps_as_vllm(genuine, name, monkeypatch):
    minor = int(genuine["version"].split(".")[1])
    monkeypatch.setattr(standin.Scheduler, "stops_at_own_preemption", minor < 33)
    for seed, expected in enumerate(genuine["runs"]):
        steps = replay(Rig(standin, SETUPS[name]), seed)
        for number, (step, real) in enumerate(zip(steps, expected, strict=True)):
            assert vars(step) == real, f"seed {seed}, step {number}"


@pytest.mark.parametrize("name", ALL)
def test_every_answer_is_whole_and_every_pause_starts_an_owner(genuine, name):
    # `replay` has checked both. That proves something only if the load caused pauses.
    assert sum(len(step["paused"]) for run in genuine["runs"] for step in run) > SEEDS


@pytest.mark.parametrize("name", ALL)
def test_vllm_still_chooses_the_kind_of_scheduler(genuine, name):
    assert genuine["class"] == ("AsyncScheduler" if ALL[name].overlap else "Scheduler")
