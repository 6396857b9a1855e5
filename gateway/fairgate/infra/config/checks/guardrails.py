"""Rules for guardrails."""

import re

from fairgate.infra.config.diagnostics import did_you_mean, either, quote
from fairgate.infra.config.findings import Findings
from fairgate.infra.config.schema import Config
from fairgate.infra.config.schema.guardrails import (
    CATEGORIES,
    INJECTION_CHECKS,
    MASKERS,
    WITH_MODEL,
    Guardrail,
)
from fairgate.infra.config.values import is_confidential

_ONLY_FOR = {
    "restore": MASKERS,
    "tool_results": INJECTION_CHECKS,
    "stream_check_bytes": ("llama_guard", "http"),
    "phone_regions": ("pii",),
    "spacy_model": ("pii",),
    "model": WITH_MODEL,
    "threshold": ("prompt_guard",),
    "labels": ("prompt_guard",),
    "url": ("http",),
    "token_file": ("http",),
    "ca_file": ("http", *WITH_MODEL),
    "allow_external": ("http",),
}
_DEFAULTS = Guardrail(name="", type="pii")


def check_guardrails(config: Config, findings: Findings) -> None:
    for guardrail in config.guardrail:
        if not findings.sure(guardrail, "type"):
            continue
        _settings_fit(guardrail, findings)
        _stages(guardrail, findings)
        _actions(guardrail, findings)
        if guardrail.type == "pii":
            _pii(guardrail, findings)
        elif guardrail.type == "http":
            _http(guardrail, findings)
        elif guardrail.type in WITH_MODEL:
            _model(guardrail, findings)


def _settings_fit(guardrail: Guardrail, findings: Findings) -> None:
    for name, types in _ONLY_FOR.items():
        if guardrail.type not in types and getattr(guardrail, name) != getattr(_DEFAULTS, name):
            fitting = either([quote(each) for each in types])
            findings.error(guardrail, name, f"{name} is only for type = {fitting}")


def _stages(guardrail: Guardrail, findings: Findings) -> None:
    if guardrail.stages == ():
        findings.error(guardrail, "stages", 'stages: list "pre", "post" or both')
    elif guardrail.type in INJECTION_CHECKS and guardrail.runs_at("post"):
        message = f'stages: {quote(guardrail.type)} judges what a model is told, so only at "pre"'
        findings.error(guardrail, "stages", message)
    elif guardrail.restore and guardrail.masks and not guardrail.runs_at("pre"):
        findings.error(guardrail, "restore", 'restore needs the stage "pre", where it masks')


def _actions(guardrail: Guardrail, findings: Findings) -> None:
    actions = guardrail.actions or {}
    for name, values in (("action", [guardrail.action]), ("actions", list(actions.values()))):
        if "mask" in values and not guardrail.masks:
            message = f'{name}: {quote(guardrail.type)} finds nothing to mask; use "block" or "log"'
            findings.error(guardrail, name, message)
    if (known := CATEGORIES.get(guardrail.type)) is None:
        return
    for category in actions:
        if category not in known:
            advice = did_you_mean(findings.report.closest(category, known))
            advice = advice or f"; use {either([quote(each) for each in known])}"
            message = f"actions: unknown category {quote(category)}{advice}"
            findings.error(guardrail, "actions", message)


def _pii(guardrail: Guardrail, findings: Findings) -> None:
    for index, region in enumerate(guardrail.phone_regions or ()):
        if region == "UK" or not re.fullmatch("[A-Z]{2}", region):
            message = f'phone_regions: {quote(region)} is no ISO country code, like "FR" or "GB"'
            findings.error(guardrail, "phone_regions", message, item=index)
    if guardrail.spacy_model is None:
        for name, action in (guardrail.actions or {}).items():
            unfindable = name in ("person", "location") and action != "allow"
            if unfindable and findings.sure(guardrail, "spacy_model"):
                findings.error(guardrail, "actions", f"actions: {quote(name)} needs a spacy_model")


def _model(guardrail: Guardrail, findings: Findings) -> None:
    if guardrail.labels is not None and not (guardrail.labels and all(guardrail.labels)):
        findings.error(guardrail, "labels", 'labels: name the classes to flag, like ["LABEL_1"]')
    if guardrail.model is None:
        findings.error(guardrail, "model", f"type = {quote(guardrail.type)} needs a model")


def _http(guardrail: Guardrail, findings: Findings) -> None:
    if guardrail.url is None:
        findings.error(guardrail, "url", 'type = "http" needs a url')
    elif not is_confidential(guardrail.url):
        if guardrail.token_file:
            message = "url: a token needs https; plain http is for loopback only"
            findings.error(guardrail, "url", message)
        else:
            findings.warn(guardrail, "url", "url: without https, prompts travel in clear")
    if guardrail.allow_external:
        message = f"guardrail {quote(guardrail.name)} sends texts to a service: they leave the site"
        findings.warn(guardrail, "allow_external", message)
    else:
        message = (
            'type = "http" makes prompts and answers leave the site; set allow_external = true'
        )
        findings.error(guardrail, "allow_external", message)
