"""Measures the capacity of pools: how many typical requests each engine runs at once.

Each engine is measured once, one after another. Waves of requests grow until one meets a limit. A
wave lasts until its first request ends, since KV blocks may run out only when the answers are
nearly whole. Requests beyond the limit merely wait, so a wave may overshoot, and what was running
meanwhile gives the figure.
"""

from collections.abc import Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from time import monotonic
from typing import Literal

from msgspec import Struct

from fairgate.infra.config.schema import Config
from fairgate.proxy.upstreams.discovery import DiscoveredUpstream
from fairgate.toolkit.probes.access import can_generate, check_access
from fairgate.toolkit.probes.engine import Engine, ProbeError
from fairgate.toolkit.probes.load import LimitFinder, LoadReading, loading
from fairgate.toolkit.probes.targets import Bounds, Target, by_engine, list_targets

# "prefill": the first answers ended before the last prompts were read. "none": no limit was met.
Cause = Literal["slots", "kv_blocks", "prefill", "none"]

_FIRST_WAVE = 4
_GROWTH = 4


@dataclass(frozen=True)
class Workload:
    """The size of a typical request."""

    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Capacity:
    """How many requests ran at once, and what kept it from being more."""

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

    def feed(self, reading: LoadReading) -> None:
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
    """Runs growing waves, of at most `most` requests, and returns the capacity that they show."""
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
    """Measures one idle engine. Raises `ProbeError` if that gives no figure."""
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
                wave.feed(await load.read())
        return wave.outcome()

    try:
        found = await search(run_wave, bounds.requests)
    except TimeoutError:
        late = f"no limit was found within {bounds.seconds:g} s"
        raise ProbeError(f"{late}; raise --timeout, or lower --output-tokens") from None
    if not found.requests:
        raise ProbeError("the requests ended before they could be seen; raise --output-tokens")
    return Capacity(found.requests * replicas, found.limit)


class UpstreamUse(Struct, frozen=True):
    """A block of the configuration that leads to an engine."""

    model: str
    upstream: str
    stated: int | None  # the capacity that the upstream's block gives now
    discovered: bool  # then that block is the model's `discover`


class EngineCapacity(Struct, frozen=True):
    url: str
    upstreams: list[UpstreamUse]
    other_pools: list[str]  # they draw on the same capacity
    capacity: int | None = None
    limit: Cause | None = None
    problem: str | None = None


class PoolCapacity(Struct, frozen=True):
    pool: str
    configured: int
    capacity: int | None  # None unless every engine was measured
    engines: list[EngineCapacity]


class Calibration:
    """Measures the engines of all pools, or of `only` one, and adds up their figures."""

    def __init__(self, config: Config, only: str | None, work: Workload, bounds: Bounds) -> None:
        self._config = config
        self._workload = work
        self._bounds = bounds
        targets = list_targets(config)
        self._all = by_engine(targets)
        self._pools = [pool for pool in config.pool if only in (None, pool.name)]
        self._outcomes: dict[str, Capacity | str] = {}
        self.engines = by_engine(each for each in targets if each.pool in self._pools)

    async def measure(self, name: str) -> None:
        """Measures one engine, through the first of its models that generates text."""
        for target in self.engines[name]:
            if not target.takes_test_requests:
                why = target.problem or "it is not a vLLM, so it has no metrics to go by"
                self._outcomes.setdefault(name, why)
                continue
            with closing(Engine(target, self._config.limits.connect_timeout)) as engine:
                found = await check_access(engine, self._config.health.path)
                if can_generate(found):
                    self._outcomes[name] = await self._attempt(engine)
                    return
            advice = "; `fairgate doctor` names the fix" if found[-1].fix else ""
            self._outcomes.setdefault(name, found[-1].detail + advice)

    def results(self) -> list[PoolCapacity]:
        results = []
        for pool in self._pools:
            mine = (each for group in self.engines.values() for each in group if each.pool == pool)
            engines = [self._engine(name, targets) for name, targets in by_engine(mine).items()]
            figures = [engine.capacity or 0 for engine in engines]
            if engines:
                total = sum(figures) if all(figures) else None
                results.append(PoolCapacity(pool.name, pool.capacity, total, engines))
        return results

    async def _attempt(self, engine: Engine) -> Capacity | str:
        try:
            return await measure(engine, self._workload, self._bounds)
        except ProbeError as error:
            return str(error)

    def _engine(self, name: str, targets: list[Target]) -> EngineCapacity:
        uses = [
            UpstreamUse(
                t.model.name,
                t.upstream.name,
                t.upstream.capacity,
                isinstance(t.upstream, DiscoveredUpstream),
            )
            for t in targets
        ]
        others = sorted({t.pool.name for t in self._all[name] if t.pool and t not in targets})
        url, outcome = targets[0].url, self._outcomes[name]
        if isinstance(outcome, str):
            return EngineCapacity(url, uses, others, problem=outcome)
        return EngineCapacity(url, uses, others, outcome.requests, outcome.limit)
