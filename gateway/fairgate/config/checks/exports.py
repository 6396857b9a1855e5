"""Rules for exports and request logs."""

import re

from fairgate.config.checks.references import declared
from fairgate.config.diagnostics import quote
from fairgate.config.findings import Findings
from fairgate.config.schema import Config
from fairgate.config.schema.exports import Export, Logging
from fairgate.config.values import is_confidential
from fairgate.contracts.exporter import KEY_RULE, is_key

_S3_NEEDS = ("bucket", "access_key_file", "secret_key_file")
_S3_ONLY = (*_S3_NEEDS, "endpoint", "path_style", "ca_file", "lock_mode", "retention")


def check_exports(config: Config, findings: Findings) -> None:
    for export in config.export:
        _export(export, findings)
        unlocked = export.kind == "s3" and export.lock_mode is None and findings.usable(export)
        if unlocked and export.name == config.audit.anchor:
            findings.warn(export, "lock_mode", "without lock_mode, audit anchors are not locked")
    _teams(config, findings)
    exports = declared(config, "export", findings) or {}
    for block in config.logging:
        target = exports.get(block.destination)
        if target and block.lock and target.lock_mode is None and findings.usable(target):
            message = f"lock: export {quote(target.name)} has no lock_mode and retention"
            findings.error(block, "lock", message)


def _export(export: Export, findings: Findings) -> None:
    if export.prefix and not is_key(export.prefix.removesuffix("/")):
        findings.error(export, "prefix", f"prefix: use {KEY_RULE}")
    if export.kind == "s3":
        _s3(export, findings)
        _lock(export, findings)
    elif export.kind == "file":
        if export.path is None:
            findings.error(export, "path", 'an export of kind "file" needs a path')
        for name in _S3_ONLY:
            if getattr(export, name):
                findings.error(export, name, f'{name} is for an export of kind "s3"')
    elif export.kind in ("gcs", "azure"):
        findings.error(export, "kind", f'kind: "{export.kind}" is not implemented; use "s3"')
    else:
        findings.error(export, "kind", 'kind: expected "s3" or "file"')


def _s3(export: Export, findings: Findings) -> None:
    for name in _S3_NEEDS:
        if getattr(export, name) is None:
            findings.error(export, name, f'an export of kind "s3" needs {name}')
    if export.path is not None:
        findings.error(export, "path", 'path is for an export of kind "file"; here it is prefix')
    if export.bucket is not None and not re.fullmatch(r"[A-Za-z0-9._-]{3,255}", export.bucket):
        findings.error(export, "bucket", 'bucket: expected only its name, like "fairgate-audit"')
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", export.region):
        findings.error(export, "region", 'region: expected a name like "eu-west-3"')
    if export.endpoint and not is_confidential(export.endpoint):
        findings.error(export, "endpoint", "endpoint: use https; plain http is for loopback only")


def _lock(export: Export, findings: Findings) -> None:
    # Neither has a default: nobody can undo a lock, or add one to what was deleted meanwhile.
    if not findings.sure(export, "lock_mode", "retention"):
        return
    if export.lock_mode and not export.retention:
        findings.error(export, "lock_mode", 'lock_mode needs a retention, like "8760h"')
    elif export.retention and not export.lock_mode:
        message = 'retention needs a lock_mode, "COMPLIANCE" or "GOVERNANCE"'
        findings.error(export, "retention", message)


def _teams(config: Config, findings: Findings) -> None:
    first: dict[str, Logging] = {}
    for block in config.logging:
        if not findings.sure(block, "teams"):
            continue
        if not block.teams:
            findings.error(block, "teams", "teams: name at least one")
        for index, team in enumerate(block.teams):
            if (other := first.setdefault(team, block)) is not block:
                message = f"team {quote(team)} is already in logging {quote(other.name)}"
                findings.error(block, "teams", message, item=index)
