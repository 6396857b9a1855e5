"""Rules for the names that lead to a model, its fallbacks and its providers."""

from fairgate.config.diagnostics import did_you_mean, quote
from fairgate.config.findings import Findings
from fairgate.config.names import MODEL_NAME_RULE, is_model_name
from fairgate.config.schema import Config, Model, Upstream
from fairgate.config.schema.models import ANY_MODEL
from fairgate.config.values import is_confidential

MAX_FALLBACKS = 4
_UNPRICED = "this hosted model has no price, so no dollar budget limits it"
# Without one of these, the request would be another one.
ESSENTIAL_FIELDS = ("model", "messages", "input", "prompt", "system", "instructions", "stream", "store")


def check_models(config: Config, findings: Findings) -> None:
    for model in config.model:
        _rules(model, findings)
        _price(model, findings)
        for upstream in model.upstream:
            _provider(model, upstream, findings)
    if not (findings.sure(config, "model") and all(findings.sure(m, "name") for m in config.model)):
        return
    models = {model.name: model for model in config.model}
    _aliases(models, findings)
    for model in config.model:
        _fallbacks(model, models, findings)
    if config.default_model is not None:
        problem = _not_for_clients(config.default_model, models, findings)
        if config.default_model == ANY_MODEL:
            problem = "give the name of one model"
        if problem and (ANY_MODEL not in models or config.default_model in models):
            findings.error(config, "default_model", f"default_model: {problem}")


def _not_for_clients(name: str, models: dict[str, Model], findings: Findings) -> str | None:
    if name not in models:
        return f"unknown model {quote(name)}{did_you_mean(findings.report.closest(name, models))}"
    return f"{quote(name)} is a guard model" if models[name].class_ == "guard" else None


def _aliases(models: dict[str, Model], findings: Findings) -> None:
    for model in models.values():
        for index, alias in enumerate(model.aliases):
            if not is_model_name(alias):
                findings.error(model, "aliases", f"aliases: use {MODEL_NAME_RULE}", item=index)
            elif alias in models:
                message = f"aliases: {quote(alias)} is the name of a model"
                findings.error(model, "aliases", message, item=index)


def _fallbacks(model: Model, models: dict[str, Model], findings: Findings) -> None:
    if len(model.fallbacks) > MAX_FALLBACKS:
        findings.error(model, "fallbacks", f"fallbacks: at most {MAX_FALLBACKS} are allowed")
    for index, name in enumerate(model.fallbacks):
        problem = _not_for_clients(name, models, findings)
        if name == model.name:
            problem = "a model cannot fall back to itself"
        elif name in model.fallbacks[:index]:
            problem = f"{quote(name)} is named twice"
        if problem:
            findings.error(model, "fallbacks", f"fallbacks: {problem}", item=index)
    if model.fallback_after and findings.sure(model, "fallbacks", "pool"):
        if not model.fallbacks:
            findings.error(model, "fallback_after", "fallback_after needs fallbacks")
        elif model.pool is None:
            message = "fallback_after needs a pool, since no other request waits for a slot"
            findings.error(model, "fallback_after", message)


def _rules(model: Model, findings: Findings) -> None:
    if model.class_ == "guard":
        for name in ("aliases", "fallbacks"):
            if getattr(model, name):
                findings.error(model, name, f"a guard model cannot have {name}")
    if model.name == ANY_MODEL and model.upstream_model is not None:
        message = (
            'upstream_model: model "*" passes on the name that it was asked for; to serve every '
            'name with one model, give that model aliases = ["*"]'
        )
        findings.error(model, "upstream_model", message)
    for index, name in enumerate(model.drop):
        if name in ESSENTIAL_FIELDS:
            findings.error(model, "drop", f"drop: {quote(name)} cannot be left out", item=index)
    if model.max_tokens and model.context_window and model.max_tokens > model.context_window:
        findings.error(model, "max_tokens", "max_tokens: must not exceed context_window")


def _price(model: Model, findings: Findings) -> None:
    if not all(findings.usable(upstream) for upstream in model.upstream) or not model.is_hosted:
        return
    if (cost := model.cost) is None:
        if findings.sure(model, "cost"):
            findings.warn(model, "name", f'{_UNPRICED}; add a cost block with unit = "usd"')
    elif findings.usable(cost) and not (cost.input_per_mtok or cost.output_per_mtok):
        findings.warn(cost, "unit", _UNPRICED)
    elif cost.unit != "usd" and model.pool is None:
        message = 'a hosted model is priced in "gpu_hours" here; dollar budgets need unit = "usd"'
        findings.warn(cost, "unit", message)


def _provider(model: Model, upstream: Upstream, findings: Findings) -> None:
    if not (findings.usable(upstream) and findings.sure(model, "key_file")):
        return
    key = upstream.key_file or model.key_file
    if key is None and upstream.kind in ("anthropic", "gemini"):
        message = f"kind = {quote(upstream.kind)} needs the provider's API key in key_file"
        findings.warn(upstream, "kind", message)
    if upstream.kind == "gemini" and upstream.base_url.endswith(("/v1beta", "/v1beta/openai")):
        message = "base_url: name the server alone, without /v1beta"
        findings.error(upstream, "base_url", message)
    if upstream.is_hosted and not is_confidential(upstream.base_url):
        message = "base_url: prompts and the key would leave the site unencrypted; use https"
        findings.warn(upstream, "base_url", message)
