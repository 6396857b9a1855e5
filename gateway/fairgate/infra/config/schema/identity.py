"""Settings of access tokens, single sign-on, provisioning and key rotation."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from fairgate.infra.config.schema.base import Block, Seconds, SecretRef, Url
from fairgate.wire.admin.permissions import RoleName


class TeamMap(Block, frozen=True, kw_only=True):
    """Gives a team to the tokens that have a claim."""

    claim: Annotated[str | None, Meta(description="The claim to read, if not `groups_claim`")] = (
        None
    )
    value: Annotated[str, Meta(description="What the claim must be or hold")]
    team: Annotated[str, Meta(description="A team that an `org` block declares")]
    project: Annotated[
        str | None, Meta(description="One of its projects, created through the admin API")
    ] = None


class Jwt(Block, frozen=True, kw_only=True):
    """Accepts an identity provider's [access tokens](identity.md) in place of keys."""

    issuer: Annotated[Url, Meta(description="The provider, exactly as in `iss`")]
    audience: Annotated[str, Meta(description="What `aud` must hold")]
    type: Annotated[
        str | None, Meta(description='What the header\'s `typ` must be, such as `"at+jwt"`')
    ] = None
    jwks_url: Annotated[Url | None, Meta(description="The key set, instead of discovery")] = None
    ca_file: Annotated[
        Path | None,
        Meta(description="PEM certificates to trust for the provider, in place of the system's"),
    ] = None
    username_claim: Annotated[str, Meta(description="The claim that names a person who is new")] = (
        "preferred_username"
    )
    groups_claim: Annotated[str, Meta(description="The claim of `map` blocks that name none")] = (
        "groups"
    )
    clock_skew: Annotated[
        Seconds, Meta(le=600, description="How far the provider's clock may be off")
    ] = Seconds(60)
    min_refresh: Annotated[
        Seconds, Meta(description="The least time between two fetches of the key set")
    ] = Seconds(60)
    rpm: Annotated[
        int,
        Meta(
            ge=0,
            le=10**9,
            description="Requests a minute for each person. 0 leaves the gateway's own limit",
        ),
    ] = 0
    tpm: Annotated[
        int, Meta(ge=0, le=10**12, description="Tokens a minute for each person. 0 is no limit")
    ] = 0
    max_inflight: Annotated[
        int, Meta(ge=0, le=10**6, description="Requests at once for each person. 0 is no limit")
    ] = 0
    resource_url: Annotated[
        Url | None,
        Meta(
            description="The public URL of `/mcp`, for MCP clients. It is accepted as an audience "
            "too"
        ),
    ] = None
    scopes: Annotated[
        tuple[str, ...], Meta(description="The scopes that MCP clients are told to ask for")
    ] = ()
    map: tuple[TeamMap, ...] = ()


class RoleMap(Block, frozen=True, kw_only=True):
    """Gives a role to the people who sign in with a claim."""

    claim: Annotated[str, Meta(description="A claim of the ID token")] = "groups"
    value: Annotated[str, Meta(description="What the claim must be or hold")]
    role: Annotated[RoleName, Meta(description="The [role](administration.md) to give")]
    org: Annotated[
        str | None, Meta(description="The organisation, for `org_admin` or `viewer`")
    ] = None
    team: Annotated[
        str | None, Meta(description="The team, for `team_admin`, `member` or `viewer`")
    ] = None


class Sso(Block, frozen=True, kw_only=True):
    """[Single sign-on](identity.md) to the console and the admin API, by OpenID Connect."""

    issuer: Annotated[Url, Meta(description="The provider, exactly as in `iss`")]
    client_id: Annotated[str, Meta(description="The gateway's id there")]
    client_secret_file: Annotated[
        SecretRef | None, Meta(description="Its secret. Without it the gateway is a public client")
    ] = None
    redirect_url: Annotated[Url, Meta(description="The public URL of `/admin/callback`")]
    ca_file: Annotated[
        Path | None,
        Meta(description="PEM certificates to trust for the provider, in place of the system's"),
    ] = None
    scopes: Annotated[
        tuple[str, ...], Meta(description="The scopes to ask for. They must include `openid`")
    ] = ("openid", "profile", "email")
    username_claim: Annotated[str, Meta(description="The claim that names a person who is new")] = (
        "preferred_username"
    )
    session_ttl: Annotated[Seconds, Meta(le=168 * 3600, description="How long a session lasts")] = (
        Seconds(8 * 3600)
    )
    recheck: Annotated[
        Seconds, Meta(description="How old claims may be before they are renewed")
    ] = Seconds(300)
    role: tuple[RoleMap, ...] = ()


class ScimGroup(Block, frozen=True, kw_only=True):
    """Gives a role in a team to a group's members. The label is the group's display name."""

    name: str
    team: Annotated[str, Meta(description="A team that an `org` block declares")]
    role: Annotated[
        Literal["member", "team_admin", "viewer"], Meta(description="The members' role in it")
    ] = "member"


class Scim(Block, frozen=True, kw_only=True):
    """Lets an identity provider [provision](identity.md) users and groups."""

    token_file: Annotated[
        SecretRef, Meta(description="The provider's bearer token, of at least 32 bytes")
    ]
    base_url: Annotated[Url, Meta(description="The public URL of `/scim/v2`")]
    group: tuple[ScimGroup, ...] = ()


class KeyRotation(Block, frozen=True, kw_only=True):
    """Lets API keys be rotated on a schedule. New secrets go to Vault, so it needs `vault`."""

    vault_prefix: Annotated[
        str,
        Meta(
            description='`MOUNT/PATH`, like `"secret/fairgate/keys"`. A team\'s keys can be '
            "written only below `PREFIX/TEAM/`"
        ),
    ]
    check_interval: Annotated[
        Seconds, Meta(description="Time between searches for keys that are due")
    ] = Seconds(3600)
