"""The two engines of the seeded run. Each counts for itself what it did for every request."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from tests.support.processes import FAIRGATE, SimulatedEngine
from tests.support.vllm import RealVllm

SLOTS = 4
STEP_TOKENS = 64  # so few that a client can leave while its prompt is read


def gauge(page, name):
    return sum(map(float, re.findall(rf"(?m)^vllm:{name}{{.*}} (\S+)$", page)))


class Simulated(SimulatedEngine):
    def __init__(self, log):
        super().__init__(
            log,
            f"--slots={SLOTS}",
            "--reclaim",
            "--step-seconds=0.004",
            f"--token-budget={STEP_TOKENS}",
        )

    def tallies(self):
        return self.http.get("/sim/tallies").json()


class Real(RealVllm):
    """vLLM with Fairgate's scheduler class, and a log of the requests that leave its scheduler."""

    def __init__(self, folder):
        folder.mkdir()
        subprocess.run([*FAIRGATE, "vllm-plugin", "-o", folder], check=True, capture_output=True)
        shutil.copy(Path(__file__).with_name("tallying_scheduler.py"), folder)
        self._tallies = folder / "tallies.jsonl"
        self._tallies.touch()
        super().__init__(
            folder / "vllm.log",
            f"--max-num-seqs={SLOTS}",
            f"--max-num-batched-tokens={STEP_TOKENS}",
            "--scheduler-cls=tallying_scheduler.TallyingScheduler",
            "--middleware=fairgate_scheduler.FairgateReport",
            env={"PYTHONPATH": str(folder), "TALLIES": str(self._tallies)},
        )

    def tallies(self):
        tallies = [json.loads(line) for line in self._tallies.read_text().splitlines()]
        for tally in tallies:
            text = self.http.post("/detokenize", json={"tokens": tally["prompt_end"]})
            tally["prompt_end"] = text.json()["prompt"]
        return tallies
