"""Applies a provider's writes to SCIM resources, and to the gateway's users and roles.

A write commits together with its consequences and its audit entries, under the lock "changes".
Refusals are `ApiError`s whose code is SCIM's `scimType`.
"""

import uuid
from collections.abc import Collection
from dataclasses import dataclass, field

from msgspec import Struct, structs

from fairgate.infra.config.schema.identity import Scim
from fairgate.infra.store import Database, Session, Table
from fairgate.records.audit.appending import append_event
from fairgate.records.audit.events import Event
from fairgate.tenancy.identity.people import (
    has_proxy_role_and_token,
    move_identities,
    user_name,
    user_named,
)
from fairgate.tenancy.identity.scim.entitlements import ACTOR, sync_roles
from fairgate.tenancy.identity.scim.rows import Stored, drop, get, members_of, put
from fairgate.tenancy.rows import find_row, now_ms
from fairgate.tenancy.users import insert_user, shut_out
from fairgate.wire.errors import ApiError

_STATE = "SELECT disabled_ms IS NOT NULL, deprovisioned FROM users WHERE id = $1"
# Both users are signed in to at one provider, and so by two accounts.
_SIGNS_IN = (
    "SELECT 1 FROM identities a JOIN identities b ON b.issuer = a.issuer AND b.source = a.source"
    " WHERE a.user_id = $1 AND b.user_id = $2 AND a.source = 'sso'"
)

MAX_MEMBERS = 100_000

_MEMBERS = Table("scim_members", dict.fromkeys(("group_id", "member_id", "document"), "TEXT"))


class Pushed(Struct, frozen=True):
    """A resource as the provider wants it."""

    kind: str
    name: str
    name_key: str
    external_id: str
    active: bool | None  # None leaves it as it is
    document: str
    members: dict[str, str]  # each one's document, by id
    among: Collection[str] | None = None  # the only members that this is about


@dataclass
class Writer:
    """The writes of one request."""

    db: Database
    settings: Scim
    request_id: str
    address: str
    affected: set[str] = field(default_factory=set)  # users whose cached keys are out of date

    async def save(self, pushed: Pushed, resource_id: str | None, version: int | None) -> Stored:
        """Updates a resource, or creates it if there is no id."""
        async with self.db.transaction() as store:
            await store.lock("changes")
            old = (
                await _get_at_version(store, pushed.kind, resource_id, version)
                if resource_id
                else None
            )
            new = await _revised(store, old, pushed)
            if pushed.kind == "User":
                detail = await self._link(store, old, new, pushed.name)
            await put(store, new)
            if pushed.kind == "User":
                users: set[str] | None = {new.user_id or "", (old and old.user_id) or ""}
            else:
                detail, users = await _set_members(store, new.id, pushed)
                users = None if old and old.name_key != new.name_key else users
            await self._record(store, new, "updated" if old else "created", detail, users)
        return new

    async def delete(self, kind: str, resource_id: str, version: int | None) -> None:
        async with self.db.transaction() as store:
            await store.lock("changes")
            old = await _get_at_version(store, kind, resource_id, version)
            await drop(store, old.id)
            if old.user_id:
                self.affected.add(old.user_id)
                state = await _set_active(store, old.user_id, active=False)
                detail = {"user": old.user_id, "state": state}
                await self._record(store, old, "deleted", detail, {old.user_id})
            else:
                await self._record(store, old, "deleted", None, None)

    async def _link(self, store: Session, old: Stored | None, new: Stored, name: str) -> object:
        """Points a SCIM user at the gateway's user of its name, and describes the result."""
        former = old.user_id if old else None
        if not new.user_id or (old and old.name_key != new.name_key):
            new.user_id = await _user_for(store, name, former)
            query = "SELECT 1 FROM scim_resources WHERE user_id = $1 AND id <> $2"
            if await find_row(store, query, new.user_id, new.id):
                raise _taken("User")
        state = await _set_active(store, new.user_id, active=new.active)
        detail = {"user": new.user_id, "state": state}
        if state != "enabled":
            self.affected.add(new.user_id)
        if former and former != new.user_id:
            self.affected.add(former)
            detail["former_user"] = former
        return detail

    async def _record(
        self, store: Session, resource: Stored, verb: str, detail: object, users: set[str] | None
    ) -> None:
        event = Event(
            kind="scim",
            action=f"scim.{resource.kind.lower()}_{verb}",
            actor=ACTOR,
            target=resource.id,
            request_id=self.request_id,
            address=self.address,
            detail=detail,
        )
        await append_event(store, event)
        self.affected |= await sync_roles(store, self.settings, users)


async def _user_for(store: Session, name: str, former_id: str | None) -> str:
    """Finds or creates the user of this name. `former_id` is the resource's before a rename."""
    name = user_name(name)
    user_id = await user_named(store, name) or (await insert_user(store, "scim", name)).id
    if user_id == former_id:
        return user_id
    if await _state(store, user_id) == "deprovisioned":
        # A leaver's name has been given out again, and their account at the provider is gone.
        await store.execute("DELETE FROM identities WHERE user_id = $1", user_id)
    if former_id:
        await _move_to_new_name(store, former_id, user_id)
    return user_id


async def _set_active(store: Session, user_id: str, *, active: bool) -> str:
    """Enables or deprovisions a user, and returns their state.

    A user whom an administrator has disabled stays disabled.
    """
    state = await _state(store, user_id)
    if state == "enabled" and not active:
        await shut_out(store, user_id, deprovisioned=True)
        return "deprovisioned"
    if state == "deprovisioned" and active:
        query = "UPDATE users SET disabled_ms = NULL, deprovisioned = FALSE WHERE id = $1"
        await store.execute(query, user_id)
        return "enabled"
    return state


async def _move_to_new_name(store: Session, former_id: str, user_id: str) -> None:
    """Moves a renamed person to their new user, along with any ban and their tokens' budgets."""
    if await store.fetch(_SIGNS_IN, user_id, former_id) or await has_proxy_role_and_token(
        store, user_id
    ):
        raise ApiError(409, "uniqueness", "Somebody else uses the gateway's user of this name.")
    if await _state(store, former_id) == "disabled":
        await shut_out(store, user_id, deprovisioned=False)
    await move_identities(store, former_id, user_id, sso=True)
    await _set_active(store, former_id, active=False)


async def _state(store: Session, user_id: str) -> str:
    disabled, deprovisioned = await find_row(store, _STATE, user_id) or (True, False)
    return "deprovisioned" if deprovisioned else "disabled" if disabled else "enabled"


async def _get_at_version(
    store: Session, kind: str, resource_id: str, version: int | None
) -> Stored:
    stored = await get(store, kind, resource_id)
    if version not in (None, stored.version):
        raise ApiError(412, "", "The resource has changed since it was read.")
    return stored


def _taken(kind: str) -> ApiError:
    return ApiError(409, "uniqueness", f"Another {kind.lower()} has this name.")


async def _revised(store: Session, old: Stored | None, pushed: Pushed) -> Stored:
    now = now_ms()
    base = old or Stored(str(uuid.uuid4()), pushed.kind, "", "", None, True, "", now, now, 0)
    query = "SELECT 1 FROM scim_resources WHERE name_key = $1 AND kind = $2 AND id <> $3"
    if await find_row(store, query, pushed.name_key, pushed.kind, base.id):
        raise _taken(pushed.kind)
    return structs.replace(
        base,
        name_key=pushed.name_key,
        external_id=pushed.external_id,
        active=bool(base.active if pushed.active is None else pushed.active),
        document=pushed.document,
        modified_ms=now,
        version=base.version + 1,
    )


async def _set_members(
    store: Session, group_id: str, pushed: Pushed
) -> tuple[object, set[str] | None]:
    """Writes a group's members. Returns the counts, and the users concerned.

    The users are None if a nested group came or went.
    """
    before, after = (await members_of(store, [group_id], pushed.among))[group_id], pushed.members
    came, went = after.keys() - before.keys(), before.keys() - after.keys()
    query = "DELETE FROM scim_members WHERE group_id = $1 AND member_id = ANY($2)"
    await store.execute(query, group_id, list(went))
    if rows := [(group_id, key, text) for key, text in after.items() if before.get(key) != text]:
        conflict = "ON CONFLICT (group_id, member_id) DO UPDATE SET document = excluded.document"
        await store.insert(_MEMBERS, rows, conflict)
    query = "SELECT COUNT(*) FROM scim_members WHERE group_id = $1"
    if came and (await store.fetch(query, group_id))[0][0] > MAX_MEMBERS:
        raise ApiError(400, "invalidValue", f"A group can have at most {MAX_MEMBERS} members.")
    query = "SELECT user_id FROM scim_resources WHERE id = ANY($1)"
    users = {row[0] for row in await store.fetch(query, list(came | went))}
    return {"added": len(came), "removed": len(went)}, None if None in users else users
