"""The MCP tool gateway in a running gateway."""

from fairgate.server.core import Core


async def add_tools(core: Core) -> None:
    pass
