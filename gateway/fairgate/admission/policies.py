"""A pool's settings, as its scheduler takes them."""

from collections import defaultdict

from fairgate.config.schema import Config, Pool
from fairgate.fairshare.messages import Policy

Routes = dict[str, tuple[str, ...]]  # each model's engines


def pool_policy(config: Config, pool: Pool) -> Policy:
    engines: dict[str, int | None] = {}
    for model in config.model:
        for upstream in model.upstream if model.pool == pool.name else ():
            engines[upstream.engine] = engines.get(upstream.engine) or upstream.capacity
    # Where upstreams come and go, each brings its own slots, up to the pool's capacity.
    elastic = any(model.discover for model in config.model if model.pool == pool.name)
    return Policy(
        name=pool.name,
        capacity=max(1, sum(filter(None, engines.values()))) if elastic else pool.capacity,
        ceiling=pool.capacity if elastic else None,
        shares={org.name: org.share for org in config.org},
        engines=engines,
        team_shares={org.name: {team.name: team.share for team in org.team} for org in config.org},
        half_life=config.fairshare.half_life,
        overcommit=pool.overcommit,
        cancel_after=pool.reclaim_grace if pool.reclaim == "cancel" else None,
        evidence_after=pool.reclaim_grace if pool.reclaim == "auto" else None,
        max_wait=pool.max_wait,
        max_waiting=pool.max_waiting,
        max_waiting_bytes=pool.max_waiting_bytes,
    )


def routes_by_pool(config: Config, drained: set[str]) -> dict[str | None, Routes]:
    """Under None are all models, since a request that runs no model takes no slot."""
    routes: dict[str | None, Routes] = defaultdict(dict)
    for model in config.model:
        listed = dict.fromkeys(upstream.engine for upstream in model.upstream)
        engines = tuple(engine for engine in listed if engine not in drained)
        routes[model.pool][model.name] = routes[None][model.name] = engines
    return routes
