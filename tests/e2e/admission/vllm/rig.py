"""Drives a scheduler as vLLM's engine loop does, with a formula in place of the model.

The scheduler comes from `standin` or from `genuine`. This module also runs in vLLM's own
environment, so it imports only the standard library.
"""

import importlib.util
import logging
import random
import sys
from collections import Counter, deque
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

SOURCE = Path(__file__).parents[4] / "deploy" / "vllm" / "fairgate_scheduler.py"
_spec = importlib.util.spec_from_file_location("fairgate_scheduler_on_rig", SOURCE)
plugin = sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(plugin)

BLOCK = 16
LOAD_STEPS = 2
OWNER, BORROWER = 0, 10


@dataclass(frozen=True)
class Setup:
    slots: int = 4
    blocks: int = 100
    budget: int = 512  # tokens in a step
    chunk: int = 0  # the most tokens of one prompt in a step
    adaptive: bool = False  # whether that grows when requests are few
    chunked: bool = True
    watermark: float = 0
    loras: int = 0
    overlap: bool = False  # asynchronous scheduling
    policy: str = "priority"
    loads: bool = False  # whether a scripted connector loads KV blocks, as `loadable` says
    labelled: bool = False  # whether a random load's requests say whose they are
    step_seconds: float = 0.02
    token_seconds: float = 0.0002  # of a prompt
    # The stand-in has none of these.
    offloading: bool = False
    loads_per_step: int = 0
    drafts: int = 0
    second_cache: str = ""


@dataclass
class Step:
    paused: list  # by the class
    preempted: list  # by vLLM itself
    started: list
    tokens: dict
    seconds: float
    loading: list  # whose KV blocks began to load, or still do


@dataclass
class Job:
    name: str
    priority: int
    prompt: list
    length: int
    lora: int = 0
    label: str | None = None
    said: list = field(default_factory=list)


def label(org, share, slots=0, max_slowdown=2):
    return plugin.Label(org, share, slots, max_slowdown).encode()


def token_at(position):
    return 1000 + position


def loadable(request, cached):
    """The tokens that the scripted connector has: the whole blocks of a prompt of even length."""
    whole = (request.num_prompt_tokens - 1) // BLOCK * BLOCK
    return 0 if request.num_prompt_tokens % 2 else max(whole - cached, 0)


class Rig:
    def __init__(self, backend, setup):
        self.backend, self.setup = backend, setup
        self.scheduler = plugin.FairgateScheduler(**backend.arguments(setup))
        backend.prepare(self.scheduler, setup)
        self.jobs, self.requests = {}, {}
        self._load_steps = {}
        self._in_flight = deque()
        self.now = 0.0

    def submit(self, name, priority, prompt=8, length=200, lora=0, label=None):
        """A prompt is its tokens, or the length of one that shares nothing."""
        if isinstance(prompt, int):
            prompt = [2000 + len(self.jobs)] * prompt
        job = self.jobs[name] = Job(name, priority, prompt, length, lora, label)
        request = self.requests[name] = self.backend.request(job, arrival=len(self.jobs))
        self.scheduler.add_request(request)
        return request

    def running(self):
        return [request.request_id for request in self.scheduler.running]

    def step(self):
        plugin.time = SimpleNamespace(monotonic=lambda: self.now)
        before = set(self.running())
        decoding = {each.request_id for each in self.scheduler.running if not each.is_prefill_chunk}
        output, paused = self._schedule()
        tokens = dict(output.num_scheduled_tokens)
        preempted = sorted(output.preempted_req_ids - set(paused))
        assert output.preempted_req_ids >= set(paused), "the workers must hear of it"
        read = sum(count for name, count in tokens.items() if name not in decoding)
        seconds = self.setup.step_seconds + read * self.setup.token_seconds
        loading = [
            name
            for name, request in self.scheduler.requests.items()
            if request.status.name == "WAITING_FOR_REMOTE_KVS"
        ]
        sampled = {name: self._sample(name, output) for name in tokens}
        self._load_steps = {name: self._load_steps.get(name, 0) + 1 for name in loading}
        loaded = {name for name, steps in self._load_steps.items() if steps == LOAD_STEPS}
        self._in_flight.append((output, sampled, loaded, seconds))
        while len(self._in_flight) > self.setup.overlap:
            *computed, took = self._in_flight.popleft()
            self.now += took
            for name, said in self.backend.deliver(self.scheduler, *computed):
                self.jobs[name].said += said
        started = [name for name in tokens if name not in before]
        return Step(paused, preempted, started, tokens, seconds, loading)

    def run(self, steps):
        return [self.step() for _ in range(steps)]

    def _schedule(self):
        paused = []

        def note(record):
            if record.levelno == logging.DEBUG:
                paused.append(record.args[0])
            return record.levelno > logging.DEBUG

        level = plugin.logger.level
        plugin.logger.setLevel(logging.DEBUG)
        plugin.logger.addFilter(note)
        try:
            return self.scheduler.schedule(False), sorted(paused)
        finally:
            plugin.logger.removeFilter(note)
            plugin.logger.setLevel(level)

    def _sample(self, name, output):
        """The token that follows what was computed. Every draft is accepted."""
        request = self.requests[name]
        if request.is_prefill_chunk:
            return []
        end = request.num_computed_tokens
        drafts = len(output.scheduled_spec_decode_tokens.get(name, ()))
        return [token_at(position) for position in range(end - drafts, end + 1)]


LABELS = [label("a", 0.7, 2), label("b", 0.3, 1), label("guest", 0)]


def arrivals(seed, setup):
    """For each step, the requests that come: a flow of borrowers, and bursts of owners."""
    dice = random.Random(seed)
    for step in range(120):
        priorities = [dice.choice([10, 11, 20, 31])] * (dice.random() < 0.3)
        priorities += [dice.choice([0, 1])] * dice.choice([0] * 30 + [1, 1, 2, 4])
        shared = [dice.randrange(3)] * dice.choice([0, 0, 40, 70])
        yield [
            {
                "name": f"{step}-{number}",
                "priority": priority,
                "prompt": shared + [dice.randrange(3, 999)] * dice.randint(1, 120),
                "length": dice.randint(1, 50),
                "lora": dice.randrange(4) if setup.loras else 0,
                "label": dice.choice(LABELS[: 2 + (priority >= BORROWER)])
                if setup.labelled
                else None,
            }
            for number, priority in enumerate(priorities)
        ]


def _check_pauses(rig, steps):
    """Only borrowers pause, and an owner starts in their place."""
    # When steps overlap, room can come a step later. A connector can delay a request too.
    delay = rig.setup.overlap + 4 * (rig.setup.offloading or rig.setup.loads)
    for number, step in enumerate(steps):
        if step.paused:
            assert all(rig.jobs[name].priority >= BORROWER for name in step.paused)
            assert all(rig.jobs[name].priority < BORROWER for name in step.started)
            soon = steps[number : number + 1 + delay]
            begun = [name for each in soon for name in each.started + each.loading]
            assert any(rig.jobs[name].priority < BORROWER for name in begun), (
                f"a borrower paused for nothing in step {number}"
            )


def replay(rig, seed):
    """Runs a random load to its end, and checks what must hold for any load."""
    steps, stops = [], Counter()

    def step():
        steps.append(rig.step())
        # Both counts stay the same for as long as no request comes or ends.
        stops.update(
            (name, len(rig.jobs), len(rig.scheduler.requests)) for name in steps[-1].paused
        )

    for batch in arrivals(seed, rig.setup):
        for request in batch:
            rig.submit(**request)
        step()
    while rig.scheduler.requests:
        step()
        assert len(steps) < 5000, "some request never ends"
    rig.run(2)  # blocks can be freed a step late
    if not rig.setup.labelled:  # with labels, owners can borrow blocks
        _check_pauses(rig, steps)
    assert max(stops.values(), default=0) <= 3, "requests displace each other in turn"
    empty = "".join(" " if each.tokens or each.loading else "e" for each in steps[120:])
    assert "e" * 8 not in empty, "it spins although requests wait"
    for job in rig.jobs.values():
        assert job.said == [token_at(len(job.prompt) + index) for index in range(job.length)]
    assert rig.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == rig.setup.blocks
    assert rig.scheduler.fairgate_report()["rules"], "it switched itself off"
    return steps


# What the stand-in can do as well as vLLM.
SETUPS = {
    "slots": Setup(slots=4, blocks=200),
    "blocks": Setup(slots=32, blocks=36),
    "both, overlapped": Setup(slots=5, blocks=36, overlap=True),
    "small budget": Setup(slots=5, blocks=36, budget=64),
    "small chunks, overlapped": Setup(slots=5, blocks=36, chunk=32, overlap=True),
    "adaptive chunks": Setup(slots=5, blocks=36, budget=128, chunk=16, adaptive=True),
    "whole prompts": Setup(slots=5, blocks=36, budget=256, chunked=False),
    "watermark": Setup(slots=32, blocks=39, watermark=0.1),
    "LoRA": Setup(slots=4, blocks=36, loras=2),
    "loads": Setup(slots=4, blocks=36, loads=True),
    "loads, overlapped": Setup(slots=6, blocks=30, loads=True, overlap=True),
    "shares, loads": Setup(slots=3, blocks=24, loads=True, labelled=True, overlap=True),
    "shares": Setup(slots=5, blocks=36, labelled=True),
    "shares, slow reading": Setup(
        slots=8, blocks=36, budget=64, labelled=True, token_seconds=0.004
    ),
    "shares, overlapped": Setup(slots=8, blocks=30, labelled=True, overlap=True, watermark=0.05),
    "shares, whole prompts": Setup(slots=5, blocks=36, budget=256, chunked=False, labelled=True),
    "shares, LoRA": Setup(slots=5, blocks=36, loras=1, labelled=True, token_seconds=0.004),
}
