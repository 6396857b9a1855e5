"""The class on vLLM's real scheduler and cache classes, under random loads and without a model.

This pins the stand-in that CI uses, and reaches what an engine on a CPU cannot: asynchronous
scheduling, and the caches of other kinds of model.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.e2e.vllm import standin
from tests.e2e.vllm.rig import SETUPS, Rig, Setup, replay
from tests.support import vllm

pytestmark = vllm.only_on_vllm

SEEDS = 20
BEYOND_THE_STANDIN = {
    "drafts": Setup(slots=5, blocks=36, drafts=3),
    "drafts, overlapped": Setup(slots=5, blocks=36, drafts=3, overlap=True),
    "sliding window": Setup(slots=8, blocks=56, second_cache="sliding window", overlap=True),
    "chunked attention": Setup(slots=8, blocks=56, second_cache="chunked attention"),
    "Mamba": Setup(slots=8, blocks=48, second_cache="Mamba", overlap=True),
    "Mamba, shares": Setup(
        slots=8, blocks=48, second_cache="Mamba", labelled=True, token_seconds=0.004
    ),
}
ALL = SETUPS | BEYOND_THE_STANDIN


@pytest.fixture(scope="module")
def genuine(tmp_path_factory):
    results = tmp_path_factory.mktemp("genuine") / "steps.json"
    wanted = {"seeds": SEEDS, "setups": {name: vars(setup) for name, setup in ALL.items()}}
    subprocess.run(
        [vllm.python(), "-m", "tests.e2e.vllm.genuine", results],
        input=json.dumps(wanted).encode(),
        cwd=Path(__file__).parents[3],
        env=os.environ | vllm.QUIET_AND_LOCAL | {"VLLM_LOGGING_LEVEL": "WARNING"},
        check=True,
    )
    return json.loads(results.read_text())


@pytest.mark.parametrize("name", SETUPS)
def test_the_standin_takes_the_same_steps_as_vllm(genuine, name):
    for seed, expected in enumerate(genuine[name]["runs"]):
        steps = replay(Rig(standin, SETUPS[name]), seed)
        for number, (step, real) in enumerate(zip(steps, expected, strict=True)):
            assert vars(step) == real, f"seed {seed}, step {number}"


@pytest.mark.parametrize("name", ALL)
def test_every_answer_is_whole_and_every_pause_starts_an_owner(genuine, name):
    # `replay` has checked both. That proves something only if the load caused pauses.
    assert sum(len(step["paused"]) for run in genuine[name]["runs"] for step in run) > SEEDS


@pytest.mark.parametrize("name", ALL)
def test_vllm_still_chooses_the_kind_of_scheduler(genuine, name):
    assert genuine[name]["class"] == ("AsyncScheduler" if ALL[name].overlap else "Scheduler")
