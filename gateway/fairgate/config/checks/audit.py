"""Rules for the audit block."""

from typing import get_args

from fairgate.config.diagnostics import either, quote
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
    if audit.anchor is not None and config.store.kind == "memory":
        message = 'anchor: a store of kind "memory" starts a new log each time'
        findings.warn(audit, "anchor", f"{message}, which the anchor will contradict")
    if audit.anchor is None and audit.anchor_max_lag and findings.sure(audit, "anchor"):
        findings.error(audit, "anchor_max_lag", "anchor_max_lag needs anchor")
    _check_retention(audit, findings)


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
