"""IP allow-lists."""

from msgspec import Struct

from fairgate.admin.calls import AdminCall, Backend, Page
from fairgate.admin.router import AdminRouter
from fairgate.tenancy import allowlists
from fairgate.tenancy.access import EVERYWHERE, Permission
from fairgate.tenancy.allowlists import Allowlist
from fairgate.tenancy.callers import Caller
from fairgate.tenancy.rows import missing
from fairgate.tenancy.scopes import locate


class AllowlistPage(Struct):
    allowlists: list[Allowlist]
    next: str | None


def add_allowlist_routes(desk: AdminRouter, backend: Backend) -> None:
    db = backend.db

    @desk.route("GET /admin/allowlists", Permission.READ_ALLOWLISTS, scoped=True)
    async def list_allowlists(call: AdminCall, query: Page) -> AllowlistPage:
        """Lists the allow-lists of organisations, teams and keys."""
        found = await allowlists.list_allowlists(db, call.reach, *query.window)
        return AllowlistPage(*query.cut(found, lambda allowlist: allowlist.path))

    @desk.route("PUT /admin/allowlists", Permission.WRITE_ALLOWLISTS, scoped=True)
    async def set_allowlist(call: AdminCall, body: Allowlist) -> Allowlist:
        """Replaces an allow-list. An empty one removes it."""
        scope = (await locate(db, body.kind, [body.name])).get(body.name)
        call.require(scope or EVERYWHERE)
        if scope is None:
            raise missing(body.kind, body.name, "name")
        with backend.authenticator.changing(lambda caller: _falls_under(caller, body)):
            return await allowlists.set_allowlist(db, call.actor, body)


def _falls_under(caller: Caller, allowlist: Allowlist) -> bool:
    names = {"org": caller.org, "team": caller.team, "key": caller.key_id}
    return names[allowlist.kind] == allowlist.name
