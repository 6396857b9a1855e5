"""Teams, their model lists and their projects.

The MCP tools that a team may call.
"""

from typing import Annotated

from msgspec import Meta, Struct

from fairgate.admin.calls import AdminCall, Backend, Page
from fairgate.admin.router import AdminRouter
from fairgate.infra.store import Database
from fairgate.proxy.mcp.allowlists import MAX_PATTERNS, ToolAllowlists, check_pattern, patterns_of
from fairgate.tenancy import teams
from fairgate.tenancy import teams as projects
from fairgate.tenancy.access import Permission, Scope
from fairgate.tenancy.orgs import find_org
from fairgate.tenancy.rows import missing
from fairgate.tenancy.teams import Project, Team

MAX_MODELS = 256


class NewTeam(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    org: str


class TeamQuery(Page, frozen=True, kw_only=True):
    org: str | None = None


class TeamPage(Struct):
    teams: list[Team]
    next: str | None


class ModelList(Struct, frozen=True, forbid_unknown_fields=True):
    """An empty list stands for every model that is not hosted."""

    models: Annotated[tuple[str, ...], Meta(max_length=MAX_MODELS)]


class NewProject(Struct, frozen=True, forbid_unknown_fields=True):
    name: str


class ProjectPage(Struct):
    projects: list[Project]
    next: str | None


async def permitted_team(db: Database, call: AdminCall, name: str, param: str = "") -> Team:
    return call.require_on(await teams.find_team(db, name), missing("team", name, param))


def add_team_routes(desk: AdminRouter, backend: Backend) -> None:
    db = backend.db

    @desk.route("GET /admin/teams", Permission.READ_TEAMS, scoped=True)
    async def list_teams(call: AdminCall, query: TeamQuery) -> TeamPage:
        """Lists teams."""
        if query.org and call.reach is None and not await find_org(db, query.org):
            raise missing("organisation", query.org, "org")
        found = await teams.list_teams(db, call.reach, query.org, *query.window)
        return TeamPage(*query.cut(found, lambda team: team.name))

    @desk.route("POST /admin/teams", Permission.WRITE_TEAMS, scoped=True, status=201)
    async def create_team(call: AdminCall, body: NewTeam) -> Team:
        """Creates a team, or enables a disabled one."""
        call.require(Scope(body.org))
        return await teams.create_team(db, call.actor, body.name, body.org)

    @desk.route("DELETE /admin/teams/{team}", Permission.WRITE_TEAMS, scoped=True)
    async def disable_team(call: AdminCall, team: str) -> Team:
        """Disables a team with its projects, and revokes its keys."""
        await permitted_team(db, call, team)
        with backend.authenticator.changing(lambda caller: caller.team == team):
            return await teams.disable_team(db, call.actor, team)

    @desk.route("GET /admin/teams/{team}/models", Permission.READ_TEAMS, scoped=True)
    async def get_models(call: AdminCall, team: str) -> ModelList:
        """Shows which models a team may use."""
        return ModelList((await permitted_team(db, call, team)).models)

    @desk.route("PUT /admin/teams/{team}/models", Permission.WRITE_MODELS, scoped=True)
    async def set_models(call: AdminCall, team: str, body: ModelList) -> ModelList:
        """Sets which models a team may use.

        What the organisation's admins set is the team's grant. Its own admins choose within that,
        and for them an empty list stands for the whole grant.
        """
        known, configured = await permitted_team(db, call, team), backend.config().model
        if unknown := set(body.models) - {model.name for model in configured}:
            raise missing("model", min(unknown), "models")
        with backend.authenticator.changing(lambda caller: caller.team == team):
            if call.may(known.scope, Permission.WRITE_TEAMS):
                saved = await teams.set_models(db, call.actor, team, body.models)
            else:
                hosted = {model.name for model in configured if model.is_hosted}
                saved = await teams.choose_models(db, call.actor, team, body.models, hosted)
        return ModelList(saved.models)


def add_project_routes(desk: AdminRouter, backend: Backend) -> None:
    db, path = backend.db, "/admin/teams/{team}/projects"

    @desk.route(f"GET {path}", Permission.READ_TEAMS, scoped=True)
    async def list_projects(call: AdminCall, team: str, query: Page) -> ProjectPage:
        """Lists a team's projects."""
        await permitted_team(db, call, team)
        found = await projects.list_projects(db, team, *query.window)
        return ProjectPage(*query.cut(found, lambda project: project.name))

    @desk.route(f"POST {path}", Permission.WRITE_PROJECTS, scoped=True, status=201)
    async def create_project(call: AdminCall, team: str, body: NewProject) -> Project:
        """Creates a project, or enables a disabled one."""
        await permitted_team(db, call, team)
        return await projects.create_project(db, call.actor, team, body.name)

    @desk.route(f"DELETE {path}/{{project}}", Permission.WRITE_PROJECTS, scoped=True)
    async def disable_project(call: AdminCall, team: str, project: str) -> Project:
        """Disables a project and revokes its keys."""
        await permitted_team(db, call, team)
        with backend.authenticator.changing(lambda c: (c.team, c.project) == (team, project)):
            return await projects.disable_project(db, call.actor, team, project)


class ToolList(Struct, frozen=True, forbid_unknown_fields=True):
    """Each is `*`, `server.*` or `server.tool`. An empty list allows no tool."""

    tools: Annotated[tuple[str, ...], Meta(max_length=MAX_PATTERNS)]


class TeamTools(Struct):
    team: str
    tools: tuple[str, ...]
    servers: list[str]


def add_tool_routes(desk: AdminRouter, backend: Backend, allowlists: ToolAllowlists) -> None:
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
