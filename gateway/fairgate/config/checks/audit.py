"""Rules for the audit block."""

from typing import get_args

from fairgate.config.diagnostics import did_you_mean, either, quote
from fairgate.config.findings import Findings
from fairgate.config.schema import Config
from fairgate.config.schema.audit import Audit, Kind

MIN_RETENTION_HOURS = 24


def check_audit(config: Config, findings: Findings) -> None:
    audit = config.audit
    if audit.signing_key_file is None and findings.sure(audit, "signing_key_file"):
        for name in ("previous_signing_key_file", "anchor", "retention"):
            if getattr(audit, name):
                advice = "`fairgate audit keygen -o FILE` makes one"
                findings.error(audit, name, f"{name} needs signing_key_file; {advice}")
    if audit.anchor is not None:
        _check_anchor(config, audit.anchor, findings)
    elif audit.anchor_max_lag and findings.sure(audit, "anchor"):
        findings.error(audit, "anchor_max_lag", "anchor_max_lag needs anchor")
    _check_retention(audit, findings)


def _check_anchor(config: Config, anchor: str, findings: Findings) -> None:
    names = [export.name for export in config.export]
    sure = findings.sure(config, "export") and all(findings.sure(e, "name") for e in config.export)
    if sure and anchor not in names:
        advice = did_you_mean(findings.report.closest(anchor, names))
        advice = advice or "; declare it in an export block"
        findings.error(config.audit, "anchor", f"unknown export {quote(anchor)}{advice}")
    if config.store.kind == "memory":
        message = 'anchor: a store of kind "memory" starts a new log each time'
        findings.warn(config.audit, "anchor", f"{message}, which the anchor will contradict")


def _check_retention(audit: Audit, findings: Findings) -> None:
    kinds, retention = get_args(Kind), audit.retention or {}
    for kind, seconds in retention.items():
        if kind not in kinds:
            message = f"{quote(kind)} is no kind of entry; use {either(kinds)}"
            findings.error(audit, "retention", f"retention: {message}")
        elif seconds < MIN_RETENTION_HOURS * 3600:
            message = f"{kind} must be at least {MIN_RETENTION_HOURS}h"
            findings.error(audit, "retention", f"retention: {message}")
    if retention and "system" not in retention and findings.usable(audit):
        message = (
            "without one for system nothing is pruned, since the log starts with such an entry"
        )
        findings.warn(audit, "retention", f"retention: {message}")
