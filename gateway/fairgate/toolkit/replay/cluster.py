"""The engines of a replay: one model's pool, on hardware that the configuration does not state."""

from collections.abc import Collection
from dataclasses import dataclass

from fairgate.admission.fairshare.fleet import Fleet
from fairgate.admission.grants import pool_policy
from fairgate.infra.config.schema import Config, Model
from fairgate.records.accounting.pricing import Prices
from fairgate.toolkit.engine.scheduler import SchedulerConfig
from fairgate.toolkit.engine.sequence import Timing
from fairgate.toolkit.replay.workload import BLOCK_TOKENS, Client


@dataclass(frozen=True, slots=True)
class Hardware:
    """The speed and size of every upstream."""

    timing: Timing = Timing()  # noqa: RUF009 (it is frozen)
    kv_tokens: int = 2000 * BLOCK_TOKENS
    token_budget: int = 8192  # for one step
    stock: bool = False  # without the scheduler class, whatever the pool expects


class Cluster:
    """One model's pool: its policy, its prices, and the settings of each simulated engine."""

    def __init__(
        self, config: Config, model: Model, hardware: Hardware, down: Collection[str] = ()
    ) -> None:
        """`model` must be in a pool. `down` names those of its upstreams that are never up."""
        self.model = model
        self.hardware = hardware
        self.pool = next(pool for pool in config.pool if pool.name == model.pool)
        self.policy = pool_policy(config, self.pool)
        self.prices = Prices(model.cost)
        self.down = [each.engine for each in model.upstream if each.name in down]
        self._isolation = config.cache_isolation
        fleet = Fleet(self.policy.engines, self.policy.capacity)
        self.engines = {
            each.engine: self._engine(
                int(fleet.engines[each.engine].slots), each.provider.takes_priority
            )
            for each in model.upstream
        }

    def salt(self, client: Client) -> str:
        """Returns a cache salt, equal for clients that can find each other's prompts."""
        depth = ("none", "org", "team", "key").index(self._isolation)
        return repr((client.corpus, *(*client.tenant, client.key)[:depth]))

    def _engine(self, slots: int, by_priority: bool) -> SchedulerConfig:
        return SchedulerConfig(
            slots=slots,
            kv_blocks=self.hardware.kv_tokens // BLOCK_TOKENS,
            block_size=BLOCK_TOKENS,
            token_budget=max(self.hardware.token_budget, slots),
            by_priority=by_priority,
            reclaim=by_priority and self.pool.reclaim != "cancel" and not self.hardware.stock,
        )
