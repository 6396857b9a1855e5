"""Reading and verifying the audit log."""

from fairgate.admin.calls import AdminCall, forbidden
from fairgate.admin.desk import Desk
from fairgate.audit.listing import Filter, Listed, list_entries
from fairgate.store import Database
from fairgate.tenancy.access import Permission


def add_audit_routes(desk: Desk, db: Database) -> None:
    @desk.route("GET /admin/audit", Permission.READ_AUDIT, scoped=True)
    async def list_audit(call: AdminCall, query: Filter) -> list[Listed]:
        """Lists audit entries. An organisation's admins see only that organisation's."""
        reach = call.reach
        if reach is not None and not reach.orgs:
            raise forbidden(call.needs)
        return await list_entries(db, query, None if reach is None else reach.orgs)
