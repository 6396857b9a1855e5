"""What there is to probe: each model's way to each of its engines."""

from collections.abc import Iterable
from dataclasses import dataclass

from fairgate.admission.policies import pool_policy
from fairgate.config import schema
from fairgate.fairshare.fleet import Fleet


@dataclass(frozen=True)
class Target:
    model: schema.Model
    upstream: schema.Upstream
    pool: schema.Pool | None
    part: int  # of the pool's capacity, as the gateway divides it; 0 without a pool

    @property
    def url(self) -> str:
        return self.upstream.base_url

    @property
    def served_name(self) -> str:
        return self.model.upstream_model or self.model.name

    @property
    def key(self) -> schema.SecretRef | None:
        return self.upstream.key_file or self.model.key_file

    @property
    def is_vllm(self) -> bool:
        return self.upstream.kind == "vllm"


@dataclass(frozen=True)
class Bounds:
    """The most that one engine is put through."""

    requests: int  # at once
    seconds: float


def list_targets(config: schema.Config) -> list[Target]:
    targets = []
    for model in config.model:
        pool = next((pool for pool in config.pool if pool.name == model.pool), None)
        fleet = Fleet(pool_policy(config, pool).engines, pool.capacity) if pool else None
        for upstream in model.upstream:
            part = int(fleet.engines[upstream.engine].slots) if fleet else 0
            targets.append(Target(model, upstream, pool, part))
    return targets


def by_engine(targets: Iterable[Target]) -> dict[str, list[Target]]:
    groups: dict[str, list[Target]] = {}
    for target in targets:
        groups.setdefault(target.url, []).append(target)
    return groups
