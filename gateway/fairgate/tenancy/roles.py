"""Grants, lists and removes the roles of users."""

from fairgate.infra.store import Database
from fairgate.records.audit.changes import change
from fairgate.tenancy.access import Role
from fairgate.tenancy.orgs import active_org
from fairgate.tenancy.revocation import revoke_stranded_keys
from fairgate.tenancy.rows import Source, too_many
from fairgate.tenancy.teams import active_team
from fairgate.tenancy.users import User, check_enabled
from fairgate.wire.errors import ApiError, invalid

MAX_ROLES = 256

_SELECT = (
    "SELECT r.role, o.name, t.name FROM roles r LEFT JOIN teams t ON t.name = r.team"
    " LEFT JOIN orgs o ON o.name = COALESCE(t.org, r.org) WHERE r.user_id = $1"
)
_IN_FORCE = " AND t.disabled_ms IS NULL AND o.disabled_ms IS NULL"


def check_shape(role: Role) -> None:
    """Refuses a role with the wrong kind of scope. Each fits one kind, and a viewer two."""
    if role.role in ("proxy_admin", "proxy_viewer") and (role.org or role.team):
        param = "team" if role.team else "org"
        raise invalid(param, f"The role {role.role} applies everywhere and takes no '{param}'.")
    if role.role == "org_admin" and role.team:
        raise invalid("team", "The role org_admin applies to an organisation and takes no 'team'.")
    if role.role == "org_admin" and not role.org:
        raise invalid("org", "The role org_admin needs 'org'.")
    if role.role in ("team_admin", "member") and not role.team:
        raise invalid("team", f"The role {role.role} needs 'team'.")
    if role.role == "viewer" and not (role.org or role.team):
        raise invalid("org", "The role viewer needs 'org' or 'team'.")


async def roles_of(source: Source, user_id: str, *, in_force: bool = False) -> list[Role]:
    """Returns a user's granted roles. One on a disabled organisation or team is not in force."""
    rows = await source.fetch(_SELECT + (_IN_FORCE if in_force else ""), user_id)
    return sorted((Role(*row) for row in rows), key=role_order)


def role_order(role: Role) -> str:
    return f"{role.role}/{role.org or ''}/{role.team or ''}"


async def grant_role(db: Database, actor: str, user: User, role: Role) -> None:
    """Grants a role. Doing so again changes nothing."""
    check_shape(role)
    async with change(db, actor=actor, action="role.granted", target=user.id) as made:
        await check_enabled(made.session, user)
        if role.team:
            await active_team(made.session, role.team, "team")
        elif role.org:
            await active_org(made.session, role.org)
        held = await roles_of(made.session, user.id)
        if role not in held and len(held) >= MAX_ROLES:
            raise too_many(f"A user can hold at most {MAX_ROLES} roles.")
        # Granting a provisioned role by hand makes it outlast the group.
        if not await made.session.fetch(
            "INSERT INTO roles (user_id, role, org, team) VALUES ($1, $2, $3, $4)"
            " ON CONFLICT (user_id, role, org, team) DO UPDATE SET by_hand = TRUE"
            " WHERE NOT roles.by_hand RETURNING 1",
            user.id,
            *_columns(role),
        ):
            return
        made.after = role


async def remove_role(db: Database, actor: str, user: User, role: Role) -> None:
    """Removes a role, and revokes the user's keys in the teams that they leave by this."""
    async with change(db, actor=actor, action="role.removed", target=user.id) as made:
        if role not in await roles_of(made.session, user.id):
            raise ApiError(404, "role_not_found", "The user does not hold this role.")
        if not await made.session.fetch(
            "DELETE FROM roles WHERE user_id = $1 AND role = $2 AND org = $3 AND team = $4"
            " AND NOT provisioned RETURNING 1",
            user.id,
            *_columns(role),
        ):
            message = "This role comes from a group at the identity provider. Remove it there."
            raise ApiError(409, "role_provisioned", message)
        await revoke_stranded_keys(made.session, "owner_id = $1", user.id)
        made.before = role


def _columns(role: Role) -> tuple[str, str, str]:
    return (role.role, "", role.team) if role.team else (role.role, role.org or "", "")
