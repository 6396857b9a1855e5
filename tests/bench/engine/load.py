"""Clients that stream completions through a gateway, and what they saw."""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from random import Random

from tests.support.processes import Gateway, model_block, write_config

HALVES = """
org "a" {
  share = 0.5
  team "a1" {}
}
org "b" {
  share = 0.5
  team "b1" {}
}
org "guest" {
  team "guests" {}
}
"""


@contextlib.contextmanager
def gateway_for(engine, folder, capacity, pool="", **options):
    """Stops the engine too, at the end. No two keys share a cache, so each prompt is read."""
    with contextlib.ExitStack() as stack:
        stack.callback(engine.stop)
        opened = 'extra_fields = ["min_tokens"]'
        settings = model_block("m", engine.url, settings=opened) + 'cache_isolation = "key"\n'
        pool = f"capacity = {capacity}\n{pool}"
        gateway = Gateway(write_config(folder, settings, pool=pool, **options))
        stack.callback(gateway.stop)
        yield gateway


def prompt(tokens, seed=0):
    """Token ids, which give an exact length on any engine."""
    return Random(seed).choices(range(1100, 8000), k=tokens)


@dataclass
class Answer:
    """Fills up while its stream runs."""

    text: str = ""
    usage: tuple = ()  # prompt and completion tokens
    error: str | None = None
    began: float = 0.0
    times: list = field(default_factory=list)  # of each token

    @property
    def first_token(self):
        return self.times[0] - self.began

    @property
    def gaps(self):
        return [later - earlier for earlier, later in pairwise(self.times)]

    def read(self, gateway, key, tokens, length, stop=None):
        body = {"model": "m", "prompt": tokens, "max_tokens": length, "temperature": 0}
        body |= {"stream_options": {"include_usage": True}, "min_tokens": length}
        self.began = time.monotonic()
        with gateway.stream("/v1/completions", body, key) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if stop is not None and stop.is_set():
                    break
                if line.startswith("data: {"):
                    self._take(json.loads(line.removeprefix("data: ")))
        return self

    def _take(self, chunk):
        if "error" in chunk:
            self.error = chunk["error"]["code"]
        if usage := chunk.get("usage"):
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]
        for choice in chunk.get("choices", ()):
            self.text += choice["text"]
            self.times.append(time.monotonic())


def ask(gateway, team, tokens, length):
    return Answer().read(gateway, gateway.new_key(team)["key"], tokens, length)


@contextlib.contextmanager
def closed_loops(gateway, team, clients, request):
    """Runs clients that ask again at once. Yields their answers, the unfinished ones too.

    `request` takes a serial number, and gives a prompt and a length. At the end each client
    leaves at its next token.
    """
    answers, stop = [], threading.Event()

    def loop(first):
        for serial in range(first, 10**9, clients):
            if stop.is_set():
                return
            answers.append(answer := Answer())
            answer.read(gateway, gateway.new_key(team)["key"], *request(serial), stop)

    with ThreadPoolExecutor(clients) as threads:
        loops = [threads.submit(loop, number) for number in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
    for each in loops:
        each.result()


def whole(answers, since=0.0, until=float("inf")):
    """Those that ended in that time, with their usage."""
    return [each for each in answers if each.usage and since < each.times[-1] <= until]
