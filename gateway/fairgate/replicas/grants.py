"""Slots, on a replica: its side of every shared pool."""

from collections.abc import Iterable
from time import monotonic, time

from msgspec.structs import replace

from fairgate.accounting.shares import ShareUsage
from fairgate.admission.grants import Grants
from fairgate.admission.policies import pool_policy, routes_by_pool
from fairgate.config.schema import Config
from fairgate.fairshare.messages import Policy, PoolState, Reading
from fairgate.replicas.link import Link
from fairgate.replicas.messages import View
from fairgate.replicas.pool import SharedPool


class SharedGrants:
    def __init__(self, link: Link) -> None:
        self.unpooled = Grants()  # it only chooses engines, which needs no agreement
        # One that leaves the configuration stays here, for its running requests.
        self.shared: dict[str, SharedPool] = {}
        self._link = link
        self._names: list[str] = []
        self._past: list[ShareUsage] = []
        self._drained: set[str] = set()
        self._cooling: dict[str, float] = {}
        link.listen("cool", tuple[str, float], lambda _, wish: self._cool(*wish))

    def restore(self, past: Iterable[ShareUsage]) -> None:
        self._past = list(past)

    def configure(self, config: Config, down: set[str], drained: set[str]) -> None:
        models = tuple(replace(model, pool=None) for model in config.model)
        self.unpooled.configure(replace(config, pool=(), model=models), down, drained)
        self._names = [pool.name for pool in config.pool]
        routes = routes_by_pool(config, drained)
        policies = {name: pool.view.policy for name, pool in self.shared.items()}
        policies |= {pool.name: pool_policy(config, pool) for pool in config.pool}
        for name, policy in policies.items():
            pool = self.shared.get(name)
            same = pool and _settings(pool.view.policy) == _settings(policy)
            since = pool.view.since if pool and same else time()
            view = View(policy, routes[name], frozenset(policy.engines) & (down | drained), since)
            if pool is not None:
                pool.see(view)
                continue
            pool = self.shared[name] = SharedPool(self._link, view, self._cooling)
            past = ((r.org, r.team, r.key_id, r.amount) for r in self._past if r.pool == name)
            pool.usage.merge(past, monotonic())
        self._past, self._drained = [], set(drained)

    def cool(self, engine: str, seconds: float) -> None:
        self._link.post("cool", (engine, seconds))
        self._cool(engine, seconds)

    def set_health(self, engine: str, healthy: bool) -> None:
        self.unpooled.set_health(engine, healthy)
        for pool in self.shared.values():
            if engine in pool.view.policy.engines and engine not in self._drained:
                down = pool.view.down - {engine} if healthy else pool.view.down | {engine}
                pool.see(replace(pool.view, down=down))

    def observe(self, engine: str, reading: Reading) -> bool:
        cancelled = [pool.observe(engine, reading) for pool in self.shared.values()]
        return any(cancelled)

    def load_on(self, engine: str) -> tuple[int, int]:
        held = (pool.holder.scheduler for pool in self.shared.values() if pool.holder)
        return max((each.load_on(engine) for each in held if each), default=(0, 0))

    def pools(self) -> list[PoolState]:
        return [self.shared[name].state() for name in self._names]

    def _cool(self, engine: str, seconds: float) -> None:
        now = monotonic()
        self.unpooled.cool(engine, seconds)
        for over in [name for name, until in self._cooling.items() if until < now]:
            del self._cooling[over]
        self._cooling[engine] = now + seconds
        for pool in self.shared.values():
            if pool.holder and pool.holder.scheduler:
                pool.holder.scheduler.cool(engine, now + seconds)


def _settings(policy: Policy) -> Policy:
    """Without what discovery changes."""
    return replace(policy, engines={}, capacity=policy.most_at_once)
