"""How many typical requests one engine runs at once.

Waves of requests grow until one meets a limit. A wave lasts until its first request ends, since
KV blocks may run out only when the answers are nearly whole. Requests beyond the limit merely
wait, so a wave may overshoot, and what was running meanwhile gives the figure.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Literal

from fairgate.probes.engine import Engine, ProbeError
from fairgate.probes.load import loading
from fairgate.probes.readings import LimitFinder, Reading
from fairgate.probes.targets import Bounds

# "prefill": the first answers ended before the last prompts were read. "none": no limit was met.
Cause = Literal["slots", "kv_blocks", "prefill", "none"]

_FIRST_WAVE = 4
_GROWTH = 4


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Capacity:
    requests: int
    limit: Cause


class Wave:
    """Turns the readings of one wave into its outcome."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._finder = LimitFinder()
        self._limits: set[str | None] = set()
        self._peak = 0
        self._fewest_when_full = size

    def feed(self, reading: Reading) -> None:
        self._peak = max(self._peak, reading.running)
        self._limits.add(self._finder.feed(reading))
        if reading.waiting and reading.kv_is_full and reading.open == self._size:
            self._fewest_when_full = min(self._fewest_when_full, reading.running)

    def outcome(self) -> Capacity:
        if "kv_blocks" in self._limits:
            return Capacity(min(self._fewest_when_full, self._peak, self._size - 1), "kv_blocks")
        if "slots" in self._limits:
            return Capacity(self._peak, "slots")
        return Capacity(self._peak, "none" if self._peak >= self._size else "prefill")


async def search(run_wave: Callable[[int], Awaitable[Capacity]], most: int) -> Capacity:
    held, size = 0, min(_FIRST_WAVE, most)
    while (outcome := await run_wave(size)).limit == "none" and size < most:
        held, size = size, min(size * _GROWTH, most)
    if outcome.limit != "kv_blocks":
        return Capacity(max(outcome.requests, held), outcome.limit)
    # The readings may have missed the fullest moment, so this figure has to prove itself.
    while outcome.requests > max(held, 1):
        size = outcome.requests
        if (outcome := await run_wave(size)).limit != "kv_blocks":
            return Capacity(size, "kv_blocks")
    return Capacity(max(held, 1), "kv_blocks")


async def measure(engine: Engine, workload: Workload, bounds: Bounds) -> Capacity:
    length = workload.prompt_tokens + workload.output_tokens
    if engine.context and length > engine.context:
        raise ProbeError(
            f"a request of {length:,} tokens exceeds its context of {engine.context:,}; "
            "lower --prompt-tokens or --output-tokens"
        )
    deadline, replicas = monotonic() + bounds.seconds, 1

    async def run_wave(size: int) -> Capacity:
        nonlocal replicas
        wave = Wave(size)
        async with loading(engine, deadline - monotonic()) as load:
            replicas = load.baseline.replicas
            for _ in range(size):
                load.send(workload.prompt_tokens, workload.output_tokens)
            while not any(stream.finished for stream in load.streams):
                wave.feed(await load.look())
        return wave.outcome()

    try:
        found = await search(run_wave, bounds.requests)
    except TimeoutError:
        late = f"no limit was found within {bounds.seconds:g} s"
        raise ProbeError(f"{late}; raise --timeout, or lower --output-tokens") from None
    if not found.requests:
        raise ProbeError("the requests ended before they could be seen; raise --output-tokens")
    return Capacity(found.requests * replicas, found.limit)
