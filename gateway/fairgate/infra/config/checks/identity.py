"""Rules for access tokens, single sign-on and provisioning."""

import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from fairgate.infra.config.findings import Findings
from fairgate.infra.config.schema import Block, Config
from fairgate.infra.config.schema.identity import Jwt, RoleMap, Scim, Sso
from fairgate.infra.config.values import NAME_PATTERN, NAME_RULE, is_confidential

_SCOPE = re.compile(r"[!#-\[\]-~]+")  # RFC 6749 §3.3
# For each role, the sets of fields that may say where it holds.
_SCOPE_FIELDS: dict[str, Sequence[tuple[str, ...]]] = {
    "proxy_admin": [()],
    "proxy_viewer": [()],
    "org_admin": [("org",)],
    "team_admin": [("team",)],
    "member": [("team",)],
    "viewer": [("org",), ("team",)],
}


def check_identity(config: Config, findings: Findings) -> None:
    if config.jwt:
        _jwt(config.jwt, findings)
    if config.sso:
        _sso(config.sso, findings)
    if config.scim:
        _scim(config.scim, findings)


def _jwt(jwt: Jwt, findings: Findings) -> None:
    _url(jwt, "issuer", findings)
    _url(jwt, "jwks_url", findings, query=True)
    _url(jwt, "resource_url", findings, ending="/mcp")
    _not_blank(jwt, findings, "audience", "type", "username_claim", "groups_claim")
    _scopes(jwt, findings)
    if not jwt.map:
        findings.error(jwt, "map", "the jwt block needs a map block, or every token is refused")
    for entry in jwt.map:
        _not_blank(entry, findings, "claim", "value")
        if entry.project is not None and not NAME_PATTERN.fullmatch(entry.project):
            findings.error(entry, "project", f"project: use {NAME_RULE}")


def _sso(sso: Sso, findings: Findings) -> None:
    _url(sso, "issuer", findings)
    _url(sso, "redirect_url", findings, ending="/admin/callback")
    _not_blank(sso, findings, "client_id", "username_claim")
    _scopes(sso, findings)
    if "openid" not in sso.scopes:
        findings.error(sso, "scopes", 'scopes: must include "openid"')
    for entry in sso.role:
        _not_blank(entry, findings, "claim", "value")
        if findings.sure(entry, "role", "org", "team"):
            _role_scope(entry, findings)


def _role_scope(entry: RoleMap, findings: Findings) -> None:
    given = tuple(name for name in ("org", "team") if getattr(entry, name) is not None)
    if given not in (places := _SCOPE_FIELDS[entry.role]):
        takes = " or ".join(name for place in places for name in place)
        advice = f"takes {takes}, and only that" if takes else "takes neither org nor team"
        findings.error(entry, "role", f"role: {entry.role} {advice}")


def _scim(scim: Scim, findings: Findings) -> None:
    _url(scim, "base_url", findings, ending="/scim/v2")
    for group in scim.group:
        if not group.name.strip():
            findings.error(group, "name", "the group block needs the group's display name")


def _url(
    block: Block, name: str, findings: Findings, *, ending: str = "", query: bool = False
) -> None:
    if (url := getattr(block, name)) is None:
        return
    if not is_confidential(url):
        findings.error(block, name, f"{name}: must be https; plain http is for loopback only")
    elif "?" in url and not query:
        findings.error(block, name, f"{name}: the URL must not have a query")
    elif not urlsplit(url).path.rstrip("/").endswith(ending):
        findings.error(block, name, f"{name}: must end in {ending}")


def _not_blank(block: Block, findings: Findings, *names: str) -> None:
    for name in names:
        if (text := getattr(block, name)) is not None and not (text.strip() and text.isprintable()):
            findings.error(block, name, f"{name}: must be printable and not empty")


def _scopes(block: Jwt | Sso, findings: Findings) -> None:
    for index, scope in enumerate(block.scopes):
        if not _SCOPE.fullmatch(scope):
            message = "scopes: each item is one scope, without spaces or quotes"
            findings.error(block, "scopes", message, item=index)
