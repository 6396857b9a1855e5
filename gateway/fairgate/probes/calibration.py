"""The capacity of pools: each engine is measured once, one after another."""

from contextlib import closing

from msgspec import Struct

from fairgate.config.schema import Config
from fairgate.probes.access import can_generate, check_access
from fairgate.probes.capacity import Capacity, Cause, Workload, measure
from fairgate.probes.engine import Engine, ProbeError
from fairgate.probes.targets import Bounds, Target, by_engine, list_targets
from fairgate.upstreams.listings import Listed


class Use(Struct, frozen=True):
    model: str
    upstream: str
    stated: int | None  # the capacity that the upstream's block gives now
    discovered: bool  # then that block is the model's `discover`


class EngineCapacity(Struct, frozen=True):
    url: str
    upstreams: list[Use]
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
        """Through the first of the engine's models that generates text."""
        for target in self.engines[name]:
            if not target.is_vllm:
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
            Use(t.model.name, t.upstream.name, t.upstream.capacity, isinstance(t.upstream, Listed))
            for t in targets
        ]
        others = sorted({t.pool.name for t in self._all[name] if t.pool and t not in targets})
        url, outcome = targets[0].url, self._outcomes[name]
        if isinstance(outcome, str):
            return EngineCapacity(url, uses, others, problem=outcome)
        return EngineCapacity(url, uses, others, outcome.requests, outcome.limit)
