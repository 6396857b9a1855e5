"""Settings of access tokens, single sign-on and provisioning."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from fairgate.infra.config.schema.base import Block, Seconds, SecretRef, Url

Role = Literal["proxy_admin", "proxy_viewer", "org_admin", "team_admin", "member", "viewer"]


class TeamMap(Block, frozen=True, kw_only=True):
    claim: str | None = None
    value: str
    team: str
    project: str | None = None


class Jwt(Block, frozen=True, kw_only=True):
    issuer: Url
    audience: str
    type: str | None = None
    jwks_url: Url | None = None
    ca_file: Path | None = None
    username_claim: str = "preferred_username"
    groups_claim: str = "groups"
    clock_skew: Annotated[Seconds, Meta(le=600)] = Seconds(60)
    min_refresh: Seconds = Seconds(60)
    rpm: Annotated[int, Meta(ge=0, le=10**9)] = 0
    tpm: Annotated[int, Meta(ge=0, le=10**12)] = 0
    max_inflight: Annotated[int, Meta(ge=0, le=10**6)] = 0
    # What MCP clients are told: the public URL of /mcp, and the scopes to ask for.
    resource_url: Url | None = None
    scopes: tuple[str, ...] = ()
    map: tuple[TeamMap, ...] = ()


class RoleMap(Block, frozen=True, kw_only=True):
    claim: str = "groups"
    value: str
    role: Role
    org: str | None = None
    team: str | None = None


class Sso(Block, frozen=True, kw_only=True):
    issuer: Url
    client_id: str
    client_secret_file: SecretRef | None = None
    redirect_url: Url
    ca_file: Path | None = None
    scopes: tuple[str, ...] = ("openid", "profile", "email")
    username_claim: str = "preferred_username"
    session_ttl: Annotated[Seconds, Meta(le=168 * 3600)] = Seconds(8 * 3600)
    recheck: Seconds = Seconds(300)
    role: tuple[RoleMap, ...] = ()


class ScimGroup(Block, frozen=True, kw_only=True):
    name: str
    team: str
    role: Literal["member", "team_admin", "viewer"] = "member"


class Scim(Block, frozen=True, kw_only=True):
    token_file: SecretRef
    base_url: Url
    group: tuple[ScimGroup, ...] = ()
