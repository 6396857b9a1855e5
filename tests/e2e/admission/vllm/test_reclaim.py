"""An owner returns to a borrowed pool: real vLLM, through the gateway, with and without the class.

Run it with `-s` to see the figures.
"""

import contextlib
import json
import secrets
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pytest

from tests.support import vllm
from tests.support.processes import FAIRGATE, Gateway, model_block, write_config
from tests.support.waiting import until

pytestmark = vllm.only_on_vllm

ALLOWANCE = 0.5  # seconds on top of the idle pool's time to the first token
ORGS = """
org "owner" {
  share = 1
  team "owners" {}
}
org "borrower" {
  team "borrowers" {}
}
"""


@dataclass(frozen=True)
class Limit:
    name: str
    slots: int
    blocks: int
    victims_of_three_owners: int


# A block is 128 tokens, and vLLM keeps one for itself. A borrower takes two, and an owner one.
LIMITS = [Limit("slots", 3, 40, 3), Limit("KV blocks", 8, 7, 2)]


def places(count):
    name = {"type": "string", "minLength": 4, "maxLength": 12}
    return {
        "type": "object",
        "properties": {
            "places": {"type": "array", "items": name, "minItems": count, "maxItems": count}
        },
        "required": ["places"],
        "additionalProperties": False,
    }


# Each comes to between 70 and 100 tokens, so that all three run when the owner returns.
PLACES = {"JSON schema": 14, "tool call": 9}
SCHEMA = {"name": "places", "schema": places(PLACES["JSON schema"])}
FUNCTION = {"name": "plan", "parameters": places(PLACES["tool call"]), "strict": True}
BORROWERS = {
    "text": {"max_tokens": 80},
    "JSON schema": {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    "tool call": {
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": {"type": "function", "function": {"name": "plan"}},
    },
}
KINDS = list(BORROWERS)
JOURNEY = (
    "Two friends have six weeks in early summer to cross Europe by train. One of them likes old"
    " churches, markets and long walks beside rivers. The other would rather swim, eat well and"
    " listen to music late into the night. They have little money, they speak some French and"
    " German, and neither of them has left home before. They do not mind slow trains or small"
    " hotels. Which cities should they visit, and what should they do in each?"
)


def borrower_request(kind):
    # The kind comes first, so that no two borrowers share a block.
    messages = [{"role": "user", "content": f"Answer as {kind}. {JOURNEY}"}]
    return {"messages": messages, "max_tokens": 118} | BORROWERS[kind]


def owner_request():
    prompt = f"Order {secrets.randbelow(900) + 100} is ready. Say so."
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 4}


@dataclass
class Answer:
    """Fills up while its stream runs."""

    text: str = ""
    tool: str = ""
    finish_reason: str | None = None
    tokens: tuple = ()  # prompt, completion, cached
    times: list = field(default_factory=list, compare=False)  # of each piece, since the request

    def read(self, gateway, key, body):
        body = body | {"model": "m", "temperature": 0, "stream_options": {"include_usage": True}}
        start = time.monotonic()
        with gateway.stream("/v1/chat/completions", body, key) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    self._take(json.loads(line.removeprefix("data: ")), time.monotonic() - start)
        return self

    def _take(self, chunk, seconds):
        if usage := chunk.get("usage"):
            cached = usage["prompt_tokens_details"]["cached_tokens"]
            self.tokens = (usage["prompt_tokens"], usage["completion_tokens"], cached)
        for choice in chunk["choices"]:
            piece = choice["delta"].get("content") or ""
            for call in choice["delta"].get("tool_calls") or ():
                self.tool += call["function"].get("name") or ""
                piece += call["function"].get("arguments") or ""
            if piece:
                self.text += piece
                self.times.append(seconds)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason


@dataclass
class Trial:
    wait: float
    paused: int
    answers: dict
    charged: dict
    generated: int  # for the borrowers, by the engine's own count


class Pool:
    def __init__(self, engine, gateway, threads):
        self.engine, self.gateway, self._threads = engine, gateway, threads

    def owners(self, count):
        key = self.gateway.key("owners")
        reads = [
            self._threads.submit(Answer().read, self.gateway, key, owner_request())
            for _ in range(count)
        ]
        return [read.result() for read in reads]

    def idle_wait(self, owners):
        self.owners(owners)  # the first batch of each shape is slow
        return statistics.median(last_first_token(self.owners(owners)) for _ in range(5))

    def trial(self, owners, last=KINDS[-1]):
        """Three borrowers fill the pool, `last` as the last, and then the owners come."""
        before = self._counters()
        keys = {kind: self.gateway.new_key("borrowers") for kind in KINDS}
        order = sorted(KINDS, key=lambda kind: kind == last)
        reads = {kind: self._borrow(kind, keys[kind]["key"]) for kind in order}
        assert self.engine.metric("num_requests_running") == len(KINDS), "a borrower ended early"
        served = self.owners(owners)
        answers = {kind: read.result() for kind, read in reads.items()}
        charged = {kind: self.gateway.spent_by(key) for kind, key in keys.items()}
        # The gateway keeps an owner's freed slot from borrowers for a moment.
        time.sleep(0.5)
        paused, generated = (now - then for now, then in zip(self._counters(), before, strict=True))
        generated -= sum(answer.tokens[1] for answer in served)
        return Trial(last_first_token(served), int(paused), answers, charged, int(generated))

    def _borrow(self, kind, key):
        answer = Answer()
        read = self._threads.submit(answer.read, self.gateway, key, borrower_request(kind))
        until(lambda: len(answer.times) >= 5 or (read.done() and read.result()), kind, seconds=120)
        return read

    def _counters(self):
        return [
            self.engine.metric(f"{name}_total") for name in ("num_preemptions", "generation_tokens")
        ]


def last_first_token(answers):
    return max((answer.times[0] for answer in answers), default=0)


@contextlib.contextmanager
def start_pool(folder, limit, *flags, reclaim="auto"):
    subprocess.run([*FAIRGATE, "vllm-plugin", "-o", folder], check=True, capture_output=True)
    flags += (f"--max-num-seqs={limit.slots}", f"--num-gpu-blocks-override={limit.blocks}")
    flags += ("--max-model-len=512",)
    with contextlib.ExitStack() as stack:
        engine = vllm.RealVllm(folder / "vllm.log", *flags, env={"PYTHONPATH": str(folder)})
        stack.callback(engine.stop)
        model, pool = (
            model_block("m", engine.url),
            f'capacity = {limit.slots}\nreclaim = "{reclaim}"',
        )
        gateway = Gateway(write_config(folder / "gateway", model, pool=pool, orgs=ORGS))
        stack.callback(gateway.stop)
        yield Pool(engine, gateway, stack.enter_context(ThreadPoolExecutor(6)))
        gateway.assert_nothing_held()


def report(title, idle, trials):
    waits = ", ".join(f"{trial.wait:.2f}" for trial in trials)
    paused = [trial.paused for trial in trials]
    print(f"\n{title}: idle {idle:.2f} s; borrowed {waits} s; borrowers paused {paused}")


@dataclass
class Run:
    limit: Limit
    log: str
    undisturbed: Trial
    idle: dict  # by the number of owners, as are the trials
    trials: dict

    def all_trials(self):
        return [trial for trials in self.trials.values() for trial in trials]


@pytest.fixture(scope="module", params=LIMITS, ids=lambda limit: limit.name)
def run(request, tmp_path_factory):
    """All the measurements with the class. The engine is gone before anything else starts."""
    limit, idle, trials = request.param, {}, {}
    with start_pool(tmp_path_factory.mktemp("reclaim"), limit, *vllm.WITH_THE_CLASS) as pool:
        undisturbed = pool.trial(owners=0)
        sizes = [answer.tokens for answer in undisturbed.answers.values()]
        print(f"\nthe borrowers' prompt, completion and cached tokens: {sizes}")
        for owners in (1, 3):
            idle[owners] = pool.idle_wait(owners)
            # The latest borrower is the worst, so each kind takes its turn as the first victim.
            trials[owners] = [pool.trial(owners, last=kind) for kind in KINDS]
            report(f"{limit.name}, with the class, {owners} at once", idle[owners], trials[owners])
        return Run(limit, pool.engine.output(), undisturbed, idle, trials)


@pytest.mark.parametrize("owners", [1, 3])
def test_owners_start_almost_as_soon_as_on_the_idle_pool(run, owners):
    assert max(trial.wait for trial in run.trials[owners]) <= run.idle[owners] + ALLOWANCE


def test_no_more_borrowers_are_paused_than_it_takes(run):
    assert run.undisturbed.paused == 0
    assert [trial.paused for trial in run.trials[1]] == [1] * 3
    assert [trial.paused for trial in run.trials[3]] == [run.limit.victims_of_three_owners] * 3


def test_paused_borrowers_say_what_undisturbed_ones_say(run):
    expected = run.undisturbed.answers
    assert expected["tool call"].tool == "plan"
    for kind, count in PLACES.items():
        assert len(json.loads(expected[kind].text)["places"]) == count
    for trial in run.all_trials():
        assert trial.answers == expected


def test_paused_borrowers_are_charged_exactly(run):
    for trial in run.all_trials():
        for kind, row in trial.charged.items():
            tokens = (row["prompt_tokens"], row["completion_tokens"], row["cached_tokens"])
            assert (tokens, row["estimated"]) == (run.undisturbed.answers[kind].tokens, 0)
        assert sum(row["completion_tokens"] for row in trial.charged.values()) == trial.generated


def test_the_engine_logs_once_that_reclaim_is_on(run):
    assert run.log.count("Fairgate reclaim is ON") == 1
    assert "Fairgate reclaim is OFF" not in run.log


@pytest.mark.parametrize("limit", LIMITS, ids=lambda limit: limit.name)
def test_control_the_stock_scheduler_keeps_the_owner_waiting(limit, tmp_path):
    with start_pool(tmp_path, limit, reclaim="engine") as pool:
        idle = pool.idle_wait(owners=1)
        trials = [pool.trial(owners=1, last=kind) for kind in KINDS]
    report(f"{limit.name}, stock, 1 at once", idle, trials)
    assert min(trial.wait for trial in trials) > idle + ALLOWANCE
    assert [trial.paused for trial in trials] == [0] * 3
