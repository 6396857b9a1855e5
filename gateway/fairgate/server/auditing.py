"""The audit log in a running gateway."""

from fairgate.admin.audit import add_audit_routes
from fairgate.server.core import Core


async def add_audit(core: Core) -> None:
    add_audit_routes(core.desk, core.backend.db)
