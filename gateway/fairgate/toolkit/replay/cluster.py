"""One model's pool, from its configuration and from what that leaves unsaid about the engines.

Finds what an operator names in the configuration, or says what they may have meant.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from fairgate.admission.fairshare.fleet import Fleet
from fairgate.admission.grants import pool_policy
from fairgate.infra.config.diagnostics import did_you_mean, either, quote
from fairgate.infra.config.schema import Config, Model
from fairgate.records.accounting.pricing import Prices
from fairgate.toolkit.engine.scheduler import SchedulerConfig
from fairgate.toolkit.engine.sequence import Timing
from fairgate.toolkit.replay.workload import BLOCK_TOKENS, Client, Tenant


@dataclass(frozen=True, slots=True)
class Hardware:
    """Alike for every upstream."""

    timing: Timing = Timing()  # noqa: RUF009 (it is frozen)
    kv_tokens: int = 2000 * BLOCK_TOKENS
    token_budget: int = 8192  # for one step
    stock: bool = False  # without the scheduler class, whatever the pool expects


class Cluster:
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
            each.engine: self._engine(int(fleet.engines[each.engine].slots), each.kind == "vllm")
            for each in model.upstream
        }

    def salt(self, client: Client) -> str:
        """Equal for clients that can find each other's prompts in a cache."""
        depth = ("none", "org", "team", "key").index(self._isolation)
        return repr((client.corpus, *(*client.tenant, client.key)[:depth]))

    def _engine(self, slots: int, is_vllm: bool) -> SchedulerConfig:
        return SchedulerConfig(
            slots=slots,
            kv_blocks=self.hardware.kv_tokens // BLOCK_TOKENS,
            block_size=BLOCK_TOKENS,
            token_budget=max(self.hardware.token_budget, slots),
            by_priority=is_vllm,
            reclaim=is_vllm and self.pool.reclaim != "cancel" and not self.hardware.stock,
        )


_MAX_LISTED = 10


class BadChoice(Exception):
    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option


def choose_model(config: Config, name: str | None) -> Model:
    model = _pooled_model(config, name)
    if not model.upstream:
        message = f"model {quote(model.name)} only discovers its upstreams, which a replay does not"
        raise BadChoice("--config", f"{message}; give it an upstream block for each engine")
    return model


def _pooled_model(config: Config, name: str | None) -> Model:
    pooled = {model.name: model for model in config.model if model.pool is not None}
    if not pooled:
        raise BadChoice("--config", "no model is in a pool, so there are no shares to simulate")
    if name is None:
        if len(pooled) > 1:
            raise BadChoice("--model", f"several models are in pools; {_one_of(pooled)}")
        return next(iter(pooled.values()))
    if name not in pooled and any(model.name == name for model in config.model):
        raise BadChoice("--model", f"model {quote(name)} is in no pool; {_one_of(pooled)}")
    _require("--model", "model", name, pooled)
    return pooled[name]


def choose_tenant(config: Config, name: str) -> Tenant:
    """`name` is ORG or ORG/TEAM."""
    orgs = {org.name: [team.name for team in org.team] for org in config.org}
    org, slash, team = name.partition("/")
    if org not in orgs and (homes := [each for each in orgs if org in orgs[each]]):
        raise BadChoice("--trace", f"{quote(org)} is a team{did_you_mean(f'{homes[0]}/{org}')}")
    _require("--trace", "organisation", org, orgs)
    if slash:
        _require("--trace", "team", team, orgs[org])
        return Tenant(org, team)
    return Tenant(org)


def check_down(model: Model, names: Sequence[str]) -> None:
    upstreams = [upstream.name for upstream in model.upstream]
    for name in names:
        _require("--down", "upstream", name, upstreams)
    if set(names) == set(upstreams):
        raise BadChoice("--down", "at least one upstream must stay up")


def _require(option: str, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        folded = {each.lower(): each for each in known}
        close = get_close_matches(name.lower(), folded, n=1)
        advice = did_you_mean(folded[close[0]]) if close else f"; {_one_of(known)}"
        raise BadChoice(option, f"unknown {kind} {quote(name)}{advice}")


def _one_of(names: Collection[str]) -> str:
    if not names:
        return "the configuration declares none"
    listed = [quote(name) for name in list(names)[:_MAX_LISTED]]
    more = [f"one of {len(names) - len(listed)} more"] if len(names) > len(listed) else []
    return f"name {either(listed + more)}"
