"""Organisations."""

from datetime import datetime
from decimal import Decimal

from msgspec import Struct, structs

from fairgate.admin.calls import AdminCall, Backend, Page
from fairgate.admin.router import AdminRouter
from fairgate.tenancy import orgs
from fairgate.tenancy.access import Permission, Scope


class NewOrg(Struct, frozen=True, forbid_unknown_fields=True):
    name: str


class Org(Struct):
    """`share` comes from the configuration. Without one, an organisation only borrows."""

    name: str
    share: Decimal
    disabled_at: datetime | None


class OrgPage(Struct):
    orgs: list[Org]
    next: str | None


def add_org_routes(desk: AdminRouter, backend: Backend) -> None:
    def with_share(org: orgs.Org) -> Org:
        shares = (known.share for known in backend.config().org if known.name == org.name)
        return Org(org.name, next(shares, Decimal(0)), org.disabled_at)

    @desk.route("GET /admin/orgs", Permission.READ_ORGS, scoped=True)
    async def list_orgs(call: AdminCall, query: Page) -> OrgPage:
        """Lists the organisations in which the caller has a role, if only on a team."""
        if (reach := call.reach) is not None:
            roles = call.principal.roles_with(call.needs)
            reach = structs.replace(reach, orgs=frozenset(role.org for role in roles if role.org))
        found = await orgs.list_orgs(backend.db, reach, *query.window)
        return OrgPage(*query.cut(list(map(with_share, found)), lambda org: org.name))

    @desk.route("POST /admin/orgs", Permission.WRITE_ORGS, status=201)
    async def create_org(call: AdminCall, body: NewOrg) -> Org:
        """Creates an organisation, or enables a disabled one."""
        call.concerns(Scope(body.name))
        return with_share(await orgs.create_org(backend.db, call.actor, body.name))

    @desk.route("DELETE /admin/orgs/{org}", Permission.WRITE_ORGS)
    async def disable_org(call: AdminCall, org: str) -> Org:
        """Disables an organisation with its teams and projects, and revokes its keys."""
        call.concerns(Scope(org))
        with backend.authenticator.changing(lambda caller: caller.org == org):
            return with_share(await orgs.disable_org(backend.db, call.actor, org))
