"""`fairgate orgs`, `teams` and `projects`."""

import click

from fairgate.cli.admin.arguments import path
from fairgate.cli.admin.client import Client
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.options import confirm, yes_option
from fairgate.cli.output import Columns, Output, Record, state


def _models(team: Record) -> object:
    return team.get("models") or "(all)"


_TEAMS: Columns = {"name": "name", "org": "org", "state": state, "models": _models}
_MODELS: Columns = {"models": _models}
_ORGS: Columns = {"name": "name", "share": "share", "state": state}
_PROJECTS: Columns = {"name": "name", "team": "team", "state": state}

_team_option = click.option("--team", metavar="TEAM", required=True, help="The team in question.")


@click.group()
def orgs() -> None:
    """Create, list and disable organisations."""


@orgs.command("list")
@admin_command
def list_orgs(admin: Client, out: Output) -> None:
    """List organisations with their shares."""
    out.listing("orgs", admin.listing("/orgs", "orgs"), _ORGS)


@orgs.command("create")
@click.argument("name")
@admin_command
def create_org(admin: Client, out: Output, name: str) -> None:
    """Create an organisation, or enable a disabled one.

    It only borrows, until the configuration gives it a share.
    """
    out.done(admin.call("POST", "/orgs", {"name": name}), f"Created organisation {name}.")


@orgs.command("disable")
@click.argument("name")
@yes_option
@admin_command
def disable_org(admin: Client, out: Output, name: str, yes: bool) -> None:
    """Disable an organisation and its teams, and revoke its keys."""
    confirm(f"Disable {name}, and revoke all its keys for good?", yes=yes)
    out.done(admin.call("DELETE", path("orgs", name)), f"Disabled organisation {name}.")


@click.group()
def teams() -> None:
    """Manage teams, and the models and MCP tools that they may use."""


@teams.command("list")
@click.option("--org", metavar="ORG", help="Only this organisation's teams.")
@admin_command
def list_teams(admin: Client, out: Output, org: str | None) -> None:
    """List teams."""
    out.listing("teams", admin.listing("/teams", "teams", org=org), _TEAMS)


@teams.command("create")
@click.argument("name")
@click.option("--org", metavar="ORG", required=True, help="The organisation that it belongs to.")
@admin_command
def create_team(admin: Client, out: Output, name: str, org: str) -> None:
    """Create a team, or enable a disabled one."""
    team = admin.call("POST", "/teams", {"name": name, "org": org})
    out.done(team, f"Created team {name} in {org}.")


@teams.command("disable")
@click.argument("name")
@yes_option
@admin_command
def disable_team(admin: Client, out: Output, name: str, yes: bool) -> None:
    """Disable a team and its projects, and revoke its keys."""
    confirm(f"Disable {name}, and revoke all its keys for good?", yes=yes)
    out.done(admin.call("DELETE", path("teams", name)), f"Disabled team {name}.")


@teams.group("models")
def model_list() -> None:
    """Restrict a team to some models."""


@model_list.command("list")
@click.argument("team")
@admin_command
def list_models(admin: Client, out: Output, team: str) -> None:
    """Show which models a team may use."""
    out.record(admin.call("GET", path("teams", team, "models")), _MODELS)


@model_list.command("set")
@click.argument("team")
@click.argument("models", nargs=-1, required=True)
@admin_command
def set_models(admin: Client, out: Output, team: str, models: tuple[str, ...]) -> None:
    """Allow these models and no others."""
    answer = admin.call("PUT", path("teams", team, "models"), {"models": models})
    out.done(answer, f"{team} may use only {', '.join(models)}.")


@model_list.command()
@click.argument("team")
@admin_command
def clear(admin: Client, out: Output, team: str) -> None:
    """Allow every model that is not hosted.

    A team's own admin goes back to the models that the team was granted.
    """
    answer = admin.call("PUT", path("teams", team, "models"), {"models": []})
    granted = ", ".join(map(str, admin.field(answer, "models", list)))
    out.done(answer, f"{team} may use {granted or 'every model that is not hosted'}.")


@teams.group("tools")
def tool_list() -> None:
    """Allow a team some MCP tools."""


@tool_list.command("list")
@click.argument("team")
@admin_command
def list_tools(admin: Client, out: Output, team: str) -> None:
    """Show which tools a team may call, and the configured servers."""
    columns: Columns = {"tools": lambda it: it.get("tools") or "(none)", "servers": "servers"}
    out.record(admin.call("GET", path("teams", team, "tools")), columns)


@tool_list.command("set")
@click.argument("team")
@click.argument("patterns", nargs=-1, required=True)
@admin_command
def set_tools(admin: Client, out: Output, team: str, patterns: tuple[str, ...]) -> None:
    """Allow these tools and no others. A pattern is server.tool, 'server.*' or '*'."""
    answer = admin.call("PUT", path("teams", team, "tools"), {"tools": patterns})
    out.done(answer, f"{team} may call only {', '.join(patterns)}.")


@tool_list.command("clear")
@click.argument("team")
@admin_command
def clear_tools(admin: Client, out: Output, team: str) -> None:
    """Allow no tool."""
    answer = admin.call("PUT", path("teams", team, "tools"), {"tools": []})
    out.done(answer, f"{team} may call no tool.")


@click.group()
def projects() -> None:
    """Create, list and disable a team's projects."""


@projects.command("list")
@_team_option
@admin_command
def list_projects(admin: Client, out: Output, team: str) -> None:
    """List a team's projects."""
    out.listing("projects", admin.listing(path("teams", team, "projects"), "projects"), _PROJECTS)


@projects.command("create")
@click.argument("name")
@_team_option
@admin_command
def create_project(admin: Client, out: Output, name: str, team: str) -> None:
    """Create a project, or enable a disabled one."""
    project = admin.call("POST", path("teams", team, "projects"), {"name": name})
    out.done(project, f"Created project {team}/{name}.")


@projects.command("disable")
@click.argument("name")
@_team_option
@yes_option
@admin_command
def disable_project(admin: Client, out: Output, name: str, team: str, yes: bool) -> None:
    """Disable a project, and revoke its keys."""
    confirm(f"Disable {team}/{name}, and revoke all its keys for good?", yes=yes)
    project = admin.call("DELETE", path("teams", team, "projects", name))
    out.done(project, f"Disabled project {team}/{name}.")
