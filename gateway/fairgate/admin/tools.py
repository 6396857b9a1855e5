"""The MCP tools that a team may call."""

from typing import Annotated

from msgspec import Meta, Struct

from fairgate.admin.backend import Backend
from fairgate.admin.calls import AdminCall
from fairgate.admin.desk import Desk
from fairgate.admin.teams import permitted_team
from fairgate.tenancy.access import Permission
from fairgate.tools.allowlists import MAX_PATTERNS, ToolAllowlists, check_pattern, patterns_of


class ToolList(Struct, frozen=True, forbid_unknown_fields=True):
    """Each is `*`, `server.*` or `server.tool`. An empty list allows no tool."""

    tools: Annotated[tuple[str, ...], Meta(max_length=MAX_PATTERNS)]


class TeamTools(Struct):
    team: str
    tools: tuple[str, ...]
    servers: list[str]


def add_tool_routes(desk: Desk, backend: Backend, allowlists: ToolAllowlists) -> None:
    db = backend.db

    def servers() -> list[str]:
        return sorted(server.name for server in backend.config().mcp_server)

    @desk.route("GET /admin/teams/{team}/tools", Permission.READ_TEAMS, scoped=True)
    async def get_tools(call: AdminCall, team: str) -> TeamTools:
        """Shows which MCP tools a team may call, and the configured servers."""
        await permitted_team(db, call, team)
        return TeamTools(team, await patterns_of(db, team), servers())

    @desk.route("PUT /admin/teams/{team}/tools", Permission.WRITE_TEAMS, scoped=True)
    async def set_tools(call: AdminCall, team: str, body: ToolList) -> TeamTools:
        """Sets which MCP tools a team may call."""
        await permitted_team(db, call, team)
        known = servers()
        for pattern in body.tools:
            check_pattern(pattern, known)
        return TeamTools(team, await allowlists.replace(call.actor, team, body.tools), known)
