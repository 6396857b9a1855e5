"""LiteLLM's proxy file: routing, limits and the cache."""

from urllib.parse import quote

from fairgate.cli.importing.draft import ORG, Block, Draft, add_fallback
from fairgate.cli.importing.litellm_models import Models
from fairgate.cli.importing.litellm_sidecars import add_guardrails, add_tool_servers
from fairgate.cli.importing.setting import Setting
from fairgate.config.names import is_model_name
from fairgate.config.schema import MIB
from fairgate.config.schema.models import ANY_MODEL

MODELS = "model_list"
_PERIODS = {"1d": "day", "24h": "day", "7d": "week", "1w": "week", "30d": "month", "1mo": "month"}


def convert(file: Setting, draft: Draft) -> None:
    router, library = file["router_settings"], file["litellm_settings"]
    general = file["general_settings"]

    def either(name: str, in_library: str | None = None) -> Setting:
        if router[name]:
            library[in_library or name].refuse(f"router_settings.{name} is used instead")
        return router[name] or library[in_library or name]

    models = Models(file, draft, either("timeout", "request_timeout").duration()).by_name
    _aliases(either("model_group_alias"), models, draft)
    _fallbacks(either("fallbacks"), either("default_fallbacks"), models)
    default = _find(general["completion_model"], models)
    if default and default.label == ANY_MODEL:
        general["completion_model"].refuse("the default must be one model")
        default = None
    draft.set(
        default_model=default and default.label,
        retries=either("num_retries").count(10),
        retry_backoff=either("retry_after").duration(),
    )
    allowed = either("allowed_fails").count(999_999)
    draft.add("health").set(
        breaker_failures=None if allowed is None else allowed + 1,
        cooldown=either("cooldown_time").duration(),
    )
    draft.add("log").set(format="json" if library["json_logs"].flag() else None)
    _limits(general, library, draft)
    _cache(library, draft)
    _redis(router, "redis_", draft)
    _redis(library["cache_params"], "", draft)
    add_guardrails(file, draft)
    add_tool_servers(file["mcp_servers"], draft)
    for setting, reason in (
        (file["include"], "other files are not read; paste them into this one"),
        (general["master_key"], "Fairgate makes its own, which calls no models"),
        (general["database_url"], "keys, teams and spend in LiteLLM's database are not read"),
        (either("routing_strategy"), "requests go by load and by cached prefix"),
        (either("context_window_fallbacks"), "the client is told, so that an agent compacts"),
        (library["drop_params"], "name the fields in a model's `drop`"),
    ):
        setting.refuse(reason)


def _find(setting: Setting, models: dict[str, Block]) -> Block | None:
    if (name := setting.text()) is not None and name not in models:
        setting.refuse("no such model is carried over")
    return models.get(name or "")


def _aliases(table: Setting, models: dict[str, Block], draft: Draft) -> None:
    for alias, entry in table.members().items():
        model = _find(entry["model"] or entry, models)
        if alias in models or alias in draft.named("model") or not is_model_name(alias):
            entry.refuse("an alias needs a name that no model has")
        elif model and model.label == ANY_MODEL:
            entry.refuse("an alias must lead to one model")
        elif model:
            entry["hidden"].take()  # aliases are never listed
            models[alias] = model.set(aliases=[*model.settings.get("aliases", ()), alias])


def _fallbacks(rules: Setting, default: Setting, models: dict[str, Block]) -> None:
    chains = {name: chain for rule in rules.items() for name, chain in rule.members().items()}
    default = chains.pop("*", default)
    for name, chain in chains.items():
        if name not in models:
            chain.refuse("no such model is carried over")
    own = {models[name].label: chain for name, chain in chains.items() if name in models}
    for model in models.values():
        chain = own.get(model.label, default)
        for item in chain.items():
            if fallback := _find(item, models):
                add_fallback(model, fallback.label or "", chain)


def _limits(general: Setting, library: Setting, draft: Draft) -> None:
    for theirs, ours in (("request", "body"), ("response", "response")):
        if size := general[f"max_{theirs}_size_mb"].number(1024):
            draft.one("limits").set(**{f"max_{ours}_bytes": max(1, int(size * MIB))})
    keys = library["default_key_generate_params"]
    draft.set(rate_limit_rpm=keys["rpm_limit"].count(10**9))
    if keys["max_budget"] and _PERIODS.get(keys["budget_duration"].text() or "") == "day":
        draft.set(budget_usd_daily=keys["max_budget"].number(10**6))
    else:
        keys["max_budget"].refuse("only a daily budget can be set for every key")
    if amount := library["max_budget"].number(10**9):
        duration = library["budget_duration"]
        if period := _PERIODS.get(duration.text() or ""):
            library["max_budget"].remark("budgets are kept in the store: see the commands below")
            options = f"--unit usd --period {period}"
            draft.commands.append(f"budgets set org {ORG} {amount.normalize():f} {options}")
        else:
            library["max_budget"].refuse("a budget needs a period of a day, a week or a month")


def _cache(library: Setting, draft: Draft) -> None:
    if not library["cache"].flag():
        return
    params = library["cache_params"]
    if params["mode"].text() == "default_off":
        return library["cache"].refuse("a request can opt out of Fairgate's cache, but not in")
    if params["type"].text() not in ("local", "redis"):
        params["type"].refuse("the cache is exact, and lives in memory and in Valkey")
    cache = draft.add("cache", comment="Without `sampled`, only temperature 0 is cached.")
    cache.set(ttl=params["ttl"].duration(), sampled=True)


def _redis(section: Setting, prefix: str, draft: Draft) -> None:
    url, host, port, password = (section[prefix + n] for n in ("url", "host", "port", "password"))
    if any(block.kind == "valkey" for block in draft.blocks):
        return (url or host).refuse("Fairgate uses one Valkey server for everything")
    if url:
        draft.add("valkey", comment=url.path).set(url_file=draft.secret(url, "valkey"))
    elif name := host.text():
        number, word = port.count(65_535, 1), password.text()
        if (port and not number) or (password and not word):
            return host.refuse("its port or password is missing")
        scheme = "rediss" if section["ssl"].flag() else "redis"
        login = f":{quote(word, safe='')}@" if word else ""
        draft.valkey(
            f"{scheme}://{login}{name}:{number or 6379}/{section['db'].count(999) or 0}", host
        )
