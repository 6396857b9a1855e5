"""Rules that a field's type cannot state. They read nothing but the configuration."""

from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction

from fairgate.config.alert_checks import check_alerts
from fairgate.config.audit_checks import check_audit
from fairgate.config.diagnostics import did_you_mean, quote
from fairgate.config.export_checks import check_exports
from fairgate.config.fields import walk_values
from fairgate.config.findings import Findings
from fairgate.config.guardrail_checks import check_guardrails
from fairgate.config.hcl.arithmetic import as_decimal
from fairgate.config.identity_checks import check_identity
from fairgate.config.listener_checks import check_listeners
from fairgate.config.mcp_checks import check_mcp
from fairgate.config.model_checks import check_models
from fairgate.config.names import MODEL_NAME_RULE, NAME_PATTERN, NAME_RULE, is_model_name
from fairgate.config.pool_checks import check_pools
from fairgate.config.request_checks import check_requests
from fairgate.config.schema import Config, Cost, Discover, Model, Org, Policy, Pool, Team, Upstream
from fairgate.config.sidecar_checks import check_sidecars
from fairgate.config.tracing_checks import check_tracing
from fairgate.config.valkey_checks import check_valkey
from fairgate.config.values import (
    is_host,
    is_host_name,
    is_port,
    is_url_path,
    split_port,
)
from fairgate.config.vault_checks import check_vault

# One unit a token. A request's cost is stored in 64 bits, which hold about 9 million units.
MAX_PRICE = 1_000_000
MIN_RETENTION_HOURS = 24

# A client that could set one of these would escape its share, its isolation or its bill.
GATEWAY_FIELDS = frozenset(
    {
        "background",
        "cache_salt",
        "conversation",
        "ec_transfer_params",
        "extra_body",
        "kv_transfer_params",
        "model",
        "previous_response_id",
        "priority",
        "request_id",
        "store",
        "stream",
        "stream_options",
        "use_beam_search",
    }
)


def check(config: Config, findings: Findings) -> None:
    _names(config, findings)
    _shares(config.org, findings)
    for org in config.org:
        _shares(org.team, findings)
    _teams(config, findings)
    for model in config.model:
        _model(model, findings)
    check_models(config, findings)
    _pool_references(config, findings)
    check_pools(config, findings)
    _cost_units(config, findings)
    _cache_salt(config, findings)
    _store(config, findings)
    check_valkey(config, findings)
    _health(config, findings)
    check_listeners(config, findings)
    check_requests(config, findings)
    check_vault(config, findings)
    check_alerts(config, findings)
    check_audit(config, findings)
    check_exports(config, findings)
    check_guardrails(config, findings)
    check_mcp(config, findings)
    check_identity(config, findings)
    check_sidecars(config, findings)
    check_tracing(config, findings)
    _omissions(config, findings)


def _names(config: Config, findings: Findings) -> None:
    named: list[Org | Team | Pool | Policy | Upstream] = [*config.org, *config.pool, *config.policy]
    named += (team for org in config.org for team in org.team)
    named += (upstream for model in config.model for upstream in model.upstream)
    for block in named:
        if not NAME_PATTERN.fullmatch(block.name):
            kind = type(block).__name__.lower()
            findings.error(block, "name", f"invalid {kind} name: use {NAME_RULE}")


def _shares(siblings: Iterable[Org | Team], findings: Findings) -> None:
    valid = []
    for block in siblings:
        share = Fraction(block.share or 0)
        if share > 1:
            findings.error(block, "share", "share: must be between 0 and 1 (25% is written 0.25)")
        elif findings.sure(block, "share"):
            valid.append((block, share))
    total = as_decimal(sum((share for _, share in valid), Fraction()))
    so_far = Fraction()
    for block, share in valid:
        so_far += share
        if so_far > 1:
            findings.error(block, "share", f"the shares add up to {total:f}, which is more than 1")
            return


def _teams(config: Config, findings: Findings) -> None:
    seen: dict[str, tuple[Org, Team]] = {}
    for org in config.org:
        for team in org.team:
            first_org, first = seen.setdefault(team.name, (org, team))
            if first is not team and findings.sure(first, "name"):
                where = f"org {quote(first_org.name)} has it on line {findings.line(first)}"
                message = f"duplicate team {quote(team.name)}: team names are global, and {where}"
                findings.error(team, "name", message)


def _model(model: Model, findings: Findings) -> None:
    if not is_model_name(model.name):
        findings.error(model, "name", f"invalid model name: use {MODEL_NAME_RULE}")
    if model.upstream_model is not None and not is_model_name(model.upstream_model):
        findings.error(model, "upstream_model", f"upstream_model: use {MODEL_NAME_RULE}")
    if model.cost is not None:
        _prices(model.cost, findings)
    if model.discover is not None:
        _discover(model.discover, findings)
    elif not model.upstream and findings.sure(model, "discover"):
        example = 'upstream "NAME" { base_url = "http://HOST:8000" }'
        message = f"a model needs at least one upstream: {example}, or a discover block"
        findings.error(model, "upstream", message)
    for index, name in enumerate(model.extra_fields):
        if name in GATEWAY_FIELDS:
            message = f"extra_fields: the gateway controls {quote(name)}; clients cannot set it"
            findings.error(model, "extra_fields", message, item=index)
    for index, host in enumerate(model.media_hosts):
        if not _is_media_host(host):
            forms = '"cdn.example.org", "*.example.org", "192.0.2.7:8443" or "[2001:db8::7]"'
            message = f"media_hosts: expected a host with no scheme or path, like {forms}"
            findings.error(model, "media_hosts", message, item=index)


def _prices(cost: Cost, findings: Findings) -> None:
    for _, field, price in walk_values(cost):
        if isinstance(price, Decimal) and price > MAX_PRICE:
            message = f"{field.key}: must be at most {MAX_PRICE}, which is one unit for each token"
            findings.error(cost, field.name, message)


def _discover(discover: Discover, findings: Findings) -> None:
    if findings.sure(discover, "folder", "dns"):
        if discover.folder is None and discover.dns is None:
            findings.error(discover, "folder", "the discover block needs folder or dns")
        if discover.folder is not None and discover.dns is not None:
            findings.error(discover, "dns", "the discover block takes folder or dns, not both")
    if not discover.networks:
        message = 'networks: list those that an upstream may be in, like ["10.20.0.0/16"]'
        findings.error(discover, "networks", message)


def _is_media_host(text: str) -> bool:
    host, port = split_port(text)
    if port is not None and not (is_port(port) and int(port)):
        return False
    return is_host_name(host[2:]) if host.startswith("*.") else is_host(host)


def _pool_references(config: Config, findings: Findings) -> None:
    if not (findings.sure(config, "pool") and all(findings.sure(p, "name") for p in config.pool)):
        return
    names = dict.fromkeys(pool.name for pool in config.pool)
    for model in config.model:
        if model.pool is not None and model.pool not in names:
            advice = did_you_mean(findings.report.closest(model.pool, names))
            advice = advice or "; declare it with a pool block"
            findings.error(model, "pool", f"unknown pool {quote(model.pool)}{advice}")


def _cost_units(config: Config, findings: Findings) -> None:
    # A pool's borrowers are ranked by what they have spent, which needs one measure.
    units: dict[str, tuple[str, Model]] = {}
    for model in config.model:
        if model.pool is None or model.cost is None or not findings.sure(model.cost, "unit"):
            continue
        unit, first = units.setdefault(model.pool, (model.cost.unit, model))
        if model.cost.unit != unit:
            message = (
                f"the models of pool {quote(model.pool)} must share one cost unit, but this one "
                f"uses {quote(model.cost.unit)} and model {quote(first.name)} uses {quote(unit)}"
            )
            findings.error(model.cost, "unit", message)


def _cache_salt(config: Config, findings: Findings) -> None:
    if config.cache_isolation == "none" or config.cache_salt_key_file is not None:
        return
    if findings.sure(config, "cache_isolation", "cache_salt_key_file"):
        message = (
            'cache_salt_key_file is required unless cache_isolation = "none"; '
            "`openssl rand -hex 32` makes a key"
        )
        findings.error(config, "cache_isolation", message)


def _store(config: Config, findings: Findings) -> None:
    store = config.store
    if store.usage_retention is not None and store.usage_retention < MIN_RETENTION_HOURS * 3600:
        message = f'usage_retention: must be at least "{MIN_RETENTION_HOURS}h"'
        findings.error(store, "usage_retention", message)
    if not findings.sure(store, "kind", "dsn_file"):
        return
    if store.kind == "postgres" and store.dsn_file is None:
        findings.error(store, "kind", 'kind = "postgres" needs dsn_file')
    if store.kind != "postgres" and store.dsn_file is not None:
        message = f'dsn_file is only for kind = "postgres", but the kind is {quote(store.kind)}'
        findings.error(store, "dsn_file", message)


def _health(config: Config, findings: Findings) -> None:
    if config.health.path is not None and not is_url_path(config.health.path):
        message = 'path: must start with "/" and be URL-safe, with no query, like "/health"'
        findings.error(config.health, "path", message)


def _omissions(config: Config, findings: Findings) -> None:
    if not config.model:
        findings.warn(config, "model", "no model is declared, so there is nothing to call")
    if not config.org:
        findings.warn(config, "org", "no team is declared, and every key belongs to a team")
    used = {model.pool for model in config.model}
    for pool in config.pool:
        if pool.name not in used:
            findings.warn(pool, "name", f"no model uses pool {quote(pool.name)}")
