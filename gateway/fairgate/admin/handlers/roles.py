"""Granting and removing roles. Both take the same permission, in the role's own scope.

Who holds which role, listed by scope rather than by user.
"""

from msgspec import Struct

from fairgate.admin.calls import AdminCall, Backend, Page
from fairgate.admin.handlers.teams import permitted_team
from fairgate.admin.router import AdminRouter
from fairgate.infra.store import Database
from fairgate.tenancy import roles
from fairgate.tenancy.access import EVERYWHERE, Permission, Role, RoleName
from fairgate.tenancy.rows import Where, missing
from fairgate.tenancy.users import find_user, get_user
from fairgate.wire.errors import invalid, quoted


class RoleChoice(Struct, frozen=True, forbid_unknown_fields=True):
    """With `team`, `org` may be left out."""

    role: RoleName
    org: str | None = None
    team: str | None = None


class RolePage(Struct):
    roles: list[Role]
    next: str | None


def add_role_routes(desk: AdminRouter, backend: Backend) -> None:
    db, path = backend.db, "/admin/users/{user}/roles"

    @desk.route(f"GET {path}", Permission.READ_USERS, scoped=True)
    async def list_roles(call: AdminCall, user: str, query: Page) -> RolePage:
        """Lists those of a user's roles that the caller may see."""
        person = await find_user(db, user, call.reach)
        if person is None:
            call.require(EVERYWHERE)
            raise missing("user", user)
        held = await roles.roles_of(db, person.id)
        visible = [role for role in held if person.id == call.actor or call.may(role.scope)]
        return RolePage(*query.pick(visible, roles.role_order))

    @desk.route(f"PUT {path}", Permission.GRANT_ROLES, scoped=True)
    async def grant_role(call: AdminCall, user: str, body: RoleChoice) -> Role:
        """Grants a role."""
        role = await _permitted_role(db, call, body)
        # Any user can be given one: people work across organisations.
        await roles.grant_role(db, call.actor, await get_user(db, user), role)
        return role

    @desk.route(f"DELETE {path}", Permission.GRANT_ROLES, scoped=True)
    async def remove_role(call: AdminCall, user: str, query: RoleChoice) -> Role:
        """Removes a role, and revokes the user's keys in teams that they leave by this."""
        role = await _permitted_role(db, call, query)
        person = await get_user(db, user)
        with backend.authenticator.changing(lambda caller: caller.user_id == person.id):
            await roles.remove_role(db, call.actor, person, role)
        return role


async def _permitted_role(db: Database, call: AdminCall, choice: RoleChoice) -> Role:
    role = Role(choice.role, choice.org or None, choice.team or None)
    roles.check_shape(role)
    if role.team:
        team = await permitted_team(db, call, role.team, "team")
        if role.org not in (None, team.org):
            raise invalid("org", f"'org' must be {quoted(team.org)} for this team, or left out.")
        role = Role(role.role, team.org, team.name)
    # A proxy role's scope is everywhere, which only a proxy admin covers.
    lesser = role.role in ("member", "viewer")
    call.require(role.scope, Permission.GRANT_ROLES if lesser else Permission.GRANT_ADMINS)
    return role


_SELECT = (
    "SELECT u.name, r.role, o.name, t.name FROM roles r JOIN users u ON u.id = r.user_id"
    " LEFT JOIN teams t ON t.name = r.team LEFT JOIN orgs o ON o.name = COALESCE(t.org, r.org)"
)
_POSITION = "(u.name || ' ' || r.role || ' ' || COALESCE(t.name, o.name, ''))"


class MemberQuery(Page, frozen=True, kw_only=True):
    team: str | None = None


class Member(Struct):
    user: str
    role: RoleName
    org: str | None
    team: str | None


class MemberPage(Struct):
    members: list[Member]
    next: str | None


def add_member_routes(desk: AdminRouter, db: Database) -> None:
    @desk.route("GET /admin/members", Permission.READ_USERS, scoped=True)
    async def list_members(call: AdminCall, query: MemberQuery) -> MemberPage:
        """Lists granted roles with their holders. Roles that come from claims are not listed."""
        where = Where()
        where.within(call.reach, org="o.name", team="t.name", owner="u.id")
        where.equal("t.name", query.team)
        found = [Member(*row) for row in await where.page(db, _SELECT, _POSITION, *query.window)]
        return MemberPage(*query.cut(found, lambda m: f"{m.user} {m.role} {m.team or m.org or ''}"))
