"""Seeded, endless streams of requests. Lengths are log-normal, as in production traces."""

from itertools import count
from math import log

from fairgate.toolkit.replay.workload import BLOCK_TOKENS, Request

CONTEXT_TOKENS = 32_000


def tokens(random, median, sigma, most):
    return max(1, min(round(random.lognormvariate(log(median), sigma)), most))


def chat(random, at=0.0):
    """Close to the Azure conversation trace: medians of 1,000 tokens in and 130 out."""
    return Request(at, tokens(random, 1000, 0.7, 14_000), tokens(random, 130, 0.95, 1000))


def long_answers(random):
    """A batch job. At 50 tokens a second, the median answer keeps its slot for 12 s."""
    while True:
        yield Request(0.0, tokens(random, 1000, 0.7, 14_000), tokens(random, 600, 0.6, 2000))


def bursts(random, size, every):
    for burst in count():
        for _ in range(size):
            yield chat(random, burst * every)


def conversations(random, pause, opening, addition):
    """Each turn sends the whole conversation again, so all but its end can come from a cache."""
    while True:
        first_block = random.getrandbits(48)
        prompt = tokens(random, opening, 0.5, CONTEXT_TOKENS // 2)
        for _ in range(random.randint(3, 40)):
            blocks = tuple(range(first_block, first_block + prompt // BLOCK_TOKENS))
            output = chat(random).output
            yield Request(pause(), prompt, output, blocks)
            prompt += output + tokens(random, addition, 1.0, 8000)
            if prompt > CONTEXT_TOKENS:
                break


def thinker(random):
    """Someone who takes 5 s on average to read an answer and write the next message."""
    return conversations(random, lambda: random.expovariate(1 / 5), opening=1000, addition=100)


def agent(random):
    """A coding agent: a long opening prompt, and a tool's result 5 ms after each answer."""
    return conversations(random, lambda: 0.005, opening=6000, addition=500)
