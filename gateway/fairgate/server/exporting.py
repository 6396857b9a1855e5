"""Exports and request logs in a running gateway."""

from fairgate.server.core import Core


async def add_exports(core: Core) -> None:
    pass
