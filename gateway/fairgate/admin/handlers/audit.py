"""Reading and verifying the audit log."""

import asyncio
from collections.abc import Awaitable, Callable

from fairgate.admin.calls import AdminCall, forbidden
from fairgate.admin.router import MAX_SECONDS, AdminRouter
from fairgate.infra.sidecars.client import SidecarError
from fairgate.infra.store import Database
from fairgate.records.audit.rows import Filter, ListedEntry, list_entries
from fairgate.records.audit.verify.verdict import Report, Unchecked
from fairgate.tenancy.access import Permission, Reach
from fairgate.tenancy.users import find_user, names_within
from fairgate.wire.errors import ApiError

VERIFY_SECONDS = MAX_SECONDS - 5


def add_audit_routes(
    desk: AdminRouter, db: Database, verify: Callable[[], Awaitable[Report]]
) -> None:
    verifying = asyncio.Lock()

    @desk.route("GET /admin/audit", Permission.READ_AUDIT, scoped=True)
    async def list_audit(call: AdminCall, query: Filter) -> list[ListedEntry]:
        """Lists audit entries. An organisation's admins see only that organisation's."""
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

    @desk.route("POST /admin/audit/verify", Permission.READ_GATEWAY, audited=False)
    async def verify_audit(call: AdminCall) -> Report:
        """Checks the log with the gateway's own key, and against the anchor if there is one."""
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


def _confine(entry: ListedEntry, reach: Reach) -> None:
    """Of an outsider who acted on an organisation, its admins learn no more than the id."""
    if entry.actor_name is None and not entry.actor.startswith("key_"):
        entry.address = None
    if isinstance(entry.detail, dict) and (roles := entry.detail.get("roles")):
        entry.detail["roles"] = [role for role in roles if role["org"] in (None, *reach.orgs)]
