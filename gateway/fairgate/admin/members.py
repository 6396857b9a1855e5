"""Who holds which role, listed by scope rather than by user."""

from msgspec import Struct

from fairgate.admin.calls import AdminCall
from fairgate.admin.desk import Desk
from fairgate.admin.paging import Page
from fairgate.store import Database
from fairgate.tenancy.access import Permission, RoleName
from fairgate.tenancy.rows import Where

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


def add_member_routes(desk: Desk, db: Database) -> None:
    @desk.route("GET /admin/members", Permission.READ_USERS, scoped=True)
    async def list_members(call: AdminCall, query: MemberQuery) -> MemberPage:
        """Lists granted roles with their holders. Roles that come from claims are not listed."""
        where = Where()
        where.within(call.reach, org="o.name", team="t.name", owner="u.id")
        where.equal("t.name", query.team)
        found = [Member(*row) for row in await where.page(db, _SELECT, _POSITION, *query.window)]
        return MemberPage(*query.cut(found, lambda m: f"{m.user} {m.role} {m.team or m.org or ''}"))
