"""Reading and verifying the audit log."""

import asyncio
from collections.abc import Awaitable, Callable

from fairgate.admin.calls import AdminCall, forbidden
from fairgate.admin.router import MAX_SECONDS, AdminRouter
from fairgate.infra.sidecars.client import SidecarError
from fairgate.infra.store import Database
from fairgate.records.audit.rows import Listed, list_entries
from fairgate.records.audit.verify.verdict import Report, Unchecked
from fairgate.tenancy.access import Reach
from fairgate.tenancy.users import find_user, names_within
from fairgate.wire.admin.permissions import Permission
from fairgate.wire.admin.reports import LIST_AUDIT, VERIFY_AUDIT, AuditQuery
from fairgate.wire.errors import ApiError

VERIFY_SECONDS = MAX_SECONDS - 5


def add_audit_routes(
    router: AdminRouter, db: Database, verify: Callable[[], Awaitable[Report]]
) -> None:
    verifying = asyncio.Lock()

    @router.handles(LIST_AUDIT)
    async def list_audit(call: AdminCall, query: AuditQuery) -> list[Listed]:
        if not call.principal.may_somewhere(call.needs):
            raise forbidden(call.needs)
        reach, people = call.reach, call.principal.reach(Permission.READ_USERS)
        user = await find_user(db, query.actor, people) if query.actor else None
        orgs = None if reach is None else reach.orgs
        entries = await list_entries(db, query, orgs, user.id if user else None)
        names = await names_within(db, {entry.actor for entry in entries}, people)
        for entry in entries:
            entry.actor_name = names.get(entry.actor)
            if reach is not None:
                _confine(entry, reach)
        return entries

    @router.handles(VERIFY_AUDIT)
    async def verify_audit(call: AdminCall) -> Report:
        if verifying.locked():
            message = "Another verification is running. Try again when it has ended."
            raise ApiError(429, "verification_running", message, headers={"retry-after": "10"})
        try:
            async with verifying, asyncio.timeout(VERIFY_SECONDS):
                return await verify()
        except TimeoutError:
            why = (
                f"It took more than {VERIFY_SECONDS} s. `fairgate audit verify` has no such limit."
            )
        except SidecarError as error:
            why = f"The anchor cannot be read: {error}"
        except Unchecked as error:
            why = str(error)
        raise ApiError(503, "not_verified", f"The log could not be checked. {why}")


def _confine(entry: Listed, reach: Reach) -> None:
    """Hides the address and the other roles of an outsider who acted on an organisation."""
    if entry.actor_name is None and not entry.actor.startswith("key_"):
        entry.address = None
    if isinstance(entry.detail, dict) and (roles := entry.detail.get("roles")):
        entry.detail["roles"] = [role for role in roles if role["org"] in (None, *reach.orgs)]
