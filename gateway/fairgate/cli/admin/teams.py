"""`fairgate teams`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin.arguments import confirm, path, yes_option
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output, Record, state

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client


def _models(team: Record) -> object:
    return team.get("models") or "(all)"


_COLUMNS: Columns = {"name": "name", "org": "org", "state": state, "models": _models}
_MODELS: Columns = {"models": _models}


@click.group()
def teams() -> None:
    """Manage teams, and the models and MCP tools that they may use."""


@teams.command("list")
@click.option("--org", metavar="ORG", help="Only this organisation's teams.")
@admin_command
def list_teams(admin: Client, out: Output, org: str | None) -> None:
    """List teams."""
    out.listing("teams", admin.listing("/teams", "teams", org=org), _COLUMNS)


@teams.command()
@click.argument("name")
@click.option("--org", metavar="ORG", required=True, help="The organisation that it belongs to.")
@admin_command
def create(admin: Client, out: Output, name: str, org: str) -> None:
    """Create a team, or enable a disabled one."""
    team = admin.call("POST", "/teams", {"name": name, "org": org})
    out.done(team, f"Created team {name} in {org}.")


@teams.command()
@click.argument("name")
@yes_option
@admin_command
def disable(admin: Client, out: Output, name: str, yes: bool) -> None:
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
    """Allow every model."""
    answer = admin.call("PUT", path("teams", team, "models"), {"models": []})
    out.done(answer, f"{team} may use every model.")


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
