"""Rules for the settings that admit requests: policies, tags and limits on every key."""

import re

from fairgate.config.diagnostics import quote
from fairgate.config.findings import Findings
from fairgate.config.names import NAME_PATTERN, NAME_RULE
from fairgate.config.schema import Config, Policy, Tags

MAX_DAILY_USD = 1_000_000

_FIELD_PATH = re.compile(r"[A-Za-z0-9_-]{1,64}(\.[A-Za-z0-9_-]{1,64}){0,7}")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]{1,128}")
# A refused tag is quoted back to the client, and an accepted one is stored.
_CREDENTIAL_HEADERS = frozenset(
    {"api-key", "authorization", "cookie", "proxy-authorization", "x-api-key", "x-goog-api-key"}
)
# Clients and proxies send these unasked, so their requests would be refused for a bad tag.
_PROTOCOL_HEADERS = frozenset(
    {"accept", "connection", "content-length", "content-type", "host", "transfer-encoding"}
    | {"accept-encoding", "user-agent", "x-forwarded-for"}
)


def check_requests(config: Config, findings: Findings) -> None:
    _one_policy_per_team(config, findings)
    for policy in config.policy:
        _required_fields(policy, findings)
    _tags(config.tags, findings)
    _key_limits(config, findings)


def _one_policy_per_team(config: Config, findings: Findings) -> None:
    seen: dict[str, Policy] = {}
    for policy in config.policy:
        for index, team in enumerate(policy.teams):
            first = seen.setdefault(team, policy)
            if first is not policy:
                where = f"policy {quote(first.name)} names it on line {findings.line(first)}"
                message = f"team {quote(team)} can have only one policy, and {where}"
                findings.error(policy, "teams", message, item=index)


def _required_fields(policy: Policy, findings: Findings) -> None:
    for index, path in enumerate(policy.require):
        if not _FIELD_PATH.fullmatch(path):
            message = (
                'require: expected a field or a dotted path, like "user" or "metadata.project": '
                "up to 8 names of 1 to 64 ASCII letters, digits, _ or -"
            )
            findings.error(policy, "require", message, item=index)


def _tags(tags: Tags, findings: Findings) -> None:
    if not _HEADER_NAME.fullmatch(tags.header):
        findings.error(tags, "header", 'header: expected a header name, like "X-Fairgate-Tags"')
    elif tags.header.lower() in _CREDENTIAL_HEADERS:
        findings.error(tags, "header", f"header: {tags.header} carries credentials, not tags")
    elif tags.header.lower() in _PROTOCOL_HEADERS:
        findings.error(tags, "header", f"header: {tags.header} already has a meaning in HTTP")
    for index, tag in enumerate(tags.allowed):
        if not NAME_PATTERN.fullmatch(tag):
            findings.error(tags, "allowed", f"invalid tag: use {NAME_RULE}", item=index)


def _key_limits(config: Config, findings: Findings) -> None:
    unlimited = not config.rate_limit_rpm and findings.sure(config, "rate_limit_rpm")
    if config.rate_limit_burst and unlimited:
        findings.error(config, "rate_limit_burst", "rate_limit_burst needs rate_limit_rpm")
    if config.budget_usd_daily > MAX_DAILY_USD:
        message = f"budget_usd_daily: must be at most {MAX_DAILY_USD}"
        findings.error(config, "budget_usd_daily", message)
