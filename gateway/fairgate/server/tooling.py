"""The MCP tool gateway in a running gateway."""

from fairgate.admin.tools import add_tool_routes
from fairgate.server.core import Core
from fairgate.tools.allowlists import ToolAllowlists


async def add_tools(core: Core) -> None:
    allowlists = ToolAllowlists(core.backend.db)
    add_tool_routes(core.desk, core.backend, allowlists)
