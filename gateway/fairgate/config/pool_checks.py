"""A pool is a set of interchangeable upstreams. These checks say where one is not."""

from fairgate.config.diagnostics import quote
from fairgate.config.findings import Findings
from fairgate.config.schema import Config, Model, Pool, Upstream


def check_pools(config: Config, findings: Findings) -> None:
    upstreams = [upstream for model in config.model for upstream in model.upstream]
    if not all(findings.sure(each, "base_url", "capacity", "kind") for each in upstreams):
        return
    _one_use_per_engine(config, findings)
    for pool in config.pool:
        models = [model for model in config.model if model.pool == pool.name]
        if models and findings.sure(pool, "capacity"):
            _same_engines(pool, models, findings)
            _capacities(pool, models, findings)
            _overcommit(pool, models, findings)


def _one_use_per_engine(config: Config, findings: Findings) -> None:
    first_use: dict[str, Model] = {}
    for model in config.model:
        for upstream in model.upstream:
            first = first_use.setdefault(upstream.engine, model)
            if first.pool != model.pool:
                message = (
                    f"this server also runs model {quote(first.name)}, which is not in the same "
                    "pool; no pool sees all its load, so shares may not hold"
                )
                findings.warn(upstream, "base_url", message)


def _same_engines(pool: Pool, models: list[Model], findings: Findings) -> None:
    first, *others = models
    for model in others:
        if {each.engine for each in model.upstream} != {each.engine for each in first.upstream}:
            message = (
                f"the upstreams of pool {quote(pool.name)} are not interchangeable: this model "
                f"and {quote(first.name)} run on different ones, so a freed slot may be of no use "
                "to its owner; give each set of servers its own pool"
            )
            findings.warn(model, "pool", message)


def _capacities(pool: Pool, models: list[Model], findings: Findings) -> None:
    stated: dict[str, int] = {}
    upstreams: list[Upstream] = [upstream for model in models for upstream in model.upstream]
    for upstream in upstreams:
        if upstream.capacity is not None:
            earlier = stated.setdefault(upstream.engine, upstream.capacity)
            if earlier != upstream.capacity:
                message = f"capacity: another block gives this server a capacity of {earlier}"
                findings.error(upstream, "capacity", message)
    total = sum(stated.values())
    unstated = len({upstream.engine for upstream in upstreams}) - len(stated)
    if stated and unstated and total >= pool.capacity:
        message = f"capacity: its upstreams state {total}, which leaves none for those that do not"
        findings.error(pool, "capacity", message)
    elif stated and not unstated and total != pool.capacity:
        message = f"capacity: its upstreams state {total} in all, so those count as proportions"
        findings.warn(pool, "capacity", message)


def _overcommit(pool: Pool, models: list[Model], findings: Findings) -> None:
    foreign = any(upstream.kind != "vllm" for model in models for upstream in model.upstream)
    if foreign and pool.overcommit > 1:
        message = "overcommit: a server other than vLLM queues owners behind the extra borrowers"
        findings.warn(pool, "overcommit", message)
