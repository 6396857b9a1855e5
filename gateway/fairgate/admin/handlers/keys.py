"""Creating, listing, revoking and rotating virtual keys.

Finding keys among many.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from fairgate.admin.calls import AdminCall, Backend, Page
from fairgate.admin.handlers.teams import permitted_team
from fairgate.admin.router import AdminRouter
from fairgate.infra.config.schema import Config
from fairgate.infra.store import Database, storable
from fairgate.tenancy import keys as key_secrets
from fairgate.tenancy.access import Permission, Reach
from fairgate.tenancy.key_records import SELECT_KEYS, Key, find_key, key_of
from fairgate.tenancy.keys import NewKey
from fairgate.tenancy.rotation import NewSchedule, set_schedule
from fairgate.tenancy.rows import Where, duration_ms, missing, now_ms
from fairgate.tenancy.teams import find_team
from fairgate.wire.errors import ApiError

_SEARCHED = ("k.name", "k.id", "k.prefix", "k.project", "u.name")


class KeyQuery(Page, frozen=True, kw_only=True):
    """`search` is a part of a key's name, id, prefix, project or owner."""

    team: str | None = None
    owner: str | None = None
    search: Annotated[str, Meta(max_length=200)] | None = None
    state: Literal["active", "ended"] | None = None
    order: Literal["asc", "desc"] = "asc"


async def search_keys(db: Database, query: KeyQuery, reach: Reach | None) -> Sequence[Key]:
    after, limit = query.window
    where = Where()
    where.within(reach, org="t.org", team="k.team", owner="k.owner_id")
    where.equal("k.team", query.team)
    where.equal("u.name", query.owner)
    if query.search:
        if not storable(query.search):
            return []
        part = where.mark(query.search)
        where.add(" OR ".join(f"STRPOS(LOWER({each}), LOWER({part})) > 0" for each in _SEARCHED))
    if query.state:
        unexpired = f"(k.expires_ms IS NULL OR k.expires_ms > {where.mark(now_ms())})"
        active = f"k.revoked_ms IS NULL AND {unexpired}"
        where.add(active if query.state == "active" else f"NOT ({active})")
    if query.order == "asc":
        rows = await where.page(db, SELECT_KEYS, "k.id", after, limit)
    else:
        if after:
            where.add(f"k.id < {where.mark(after)}")
        rows = await where.page(db, SELECT_KEYS, "k.id DESC", None, limit)
    return [key_of(row) for row in rows]


class CreatedKey(Key, frozen=True):
    """`key` is the secret, which is never shown again."""

    key: str


class KeyPage(Struct):
    keys: list[Key]
    next: str | None


class Grace(Struct, frozen=True, forbid_unknown_fields=True):
    grace_period: str = "0s"


class RotatedKey(Struct):
    """`key` is the new secret, which is never shown again."""

    id: str
    key: str
    previous_expires_at: datetime


def add_key_routes(desk: AdminRouter, backend: Backend) -> None:
    db, keys = backend.db, backend.keys

    @desk.route("GET /admin/keys", Permission.READ_KEYS, scoped=True)
    async def list_keys(call: AdminCall, query: KeyQuery) -> KeyPage:
        """Lists keys, oldest first by default, without their secrets."""
        if query.team and call.reach is None and not await find_team(db, query.team):
            raise missing("team", query.team, "team")
        return KeyPage(*query.cut(await search_keys(db, query, call.reach), lambda key: key.id))

    @desk.route("POST /admin/keys", Permission.CREATE_KEYS, scoped=True, status=201)
    async def create_key(call: AdminCall, body: NewKey) -> CreatedKey:
        """Creates a key. One that a member creates is owned by that member."""
        team, config = await permitted_team(db, call, body.team, "team"), backend.config()
        if not call.may(team.scope, Permission.CONFIGURE_KEYS):
            body = _as_member(body, call.principal.name, config)
        if body.policy and all(policy.name != body.policy for policy in config.policy):
            raise missing("policy", body.policy, "policy")
        for name in body.guardrails:
            if all(guardrail.name != name for guardrail in config.guardrail):
                raise missing("guardrail", name, "guardrails")
        key, secret = await keys.create(call.actor, body)
        return CreatedKey(**structs.asdict(key), key=secret)

    @desk.route("DELETE /admin/keys/{key_id}", Permission.WRITE_KEYS, scoped=True)
    async def revoke_key(call: AdminCall, key_id: str) -> Key:
        """Revokes a key. Its running requests finish."""
        await permitted_key(db, call, key_id)
        with backend.authenticator.changing(lambda caller: caller.key_id == key_id):
            return await keys.revoke(call.actor, key_id)


def add_rotation_routes(desk: AdminRouter, backend: Backend) -> None:
    db = backend.db

    @desk.route("POST /admin/keys/{key_id}/rotate", Permission.WRITE_KEYS, scoped=True)
    async def rotate_key(call: AdminCall, key_id: str, body: Grace) -> RotatedKey:
        """Gives a key a new secret. The old one works until the grace period ends."""
        await permitted_key(db, call, key_id)
        longest = key_secrets.MAX_GRACE_HOURS
        grace = duration_ms("grace_period", body.grace_period, max_hours=longest)
        with backend.authenticator.changing(lambda caller: caller.key_id == key_id):
            return RotatedKey(key_id, *await key_secrets.rotate_key(db, call.actor, key_id, grace))

    @desk.route("PUT /admin/keys/{key_id}/rotation", Permission.WRITE_KEYS, scoped=True)
    async def schedule_rotation(call: AdminCall, key_id: str, body: NewSchedule) -> Key:
        """Has a key's secret replaced at intervals and delivered to Vault."""
        await permitted_key(db, call, key_id)
        return await set_schedule(db, call.actor, key_id, body, backend.config().key_rotation)


async def permitted_key(db: Database, call: AdminCall, key_id: str) -> Key:
    return call.require_on(await find_key(db, key_id), missing("key", key_id))


def _as_member(new: NewKey, member: str | None, config: Config) -> NewKey:
    if new.owner and new.owner != member:
        raise _for_admins("owner", "name another 'owner'")
    if new.policy:
        raise _for_admins("policy", "choose a 'policy'")
    # A key's own rpm replaces both of the gateway's settings, so it may exceed neither.
    ceiling = min(config.rate_limit_rpm, config.rate_limit_burst or config.rate_limit_rpm)
    if ceiling and new.rpm > ceiling:
        raise _for_admins("rpm", f"set 'rpm' above {ceiling}")
    return structs.replace(new, owner=member)


def _for_admins(param: str, what: str) -> ApiError:
    return ApiError(403, "forbidden", f"Only the team's admins may {what}.", param=param)
