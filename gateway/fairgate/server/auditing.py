"""The audit log in a running gateway."""

from fairgate.server.core import Core


async def add_audit(core: Core) -> None:
    pass
