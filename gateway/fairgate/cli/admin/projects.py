"""`fairgate projects`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin.arguments import confirm, path, yes_option
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output, state

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client

_COLUMNS: Columns = {"name": "name", "team": "team", "state": state}

_team_option = click.option("--team", metavar="TEAM", required=True, help="The team in question.")


@click.group()
def projects() -> None:
    """Create, list and disable a team's projects."""


@projects.command("list")
@_team_option
@admin_command
def list_projects(admin: Client, out: Output, team: str) -> None:
    """List a team's projects."""
    out.listing("projects", admin.listing(path("teams", team, "projects"), "projects"), _COLUMNS)


@projects.command()
@click.argument("name")
@_team_option
@admin_command
def create(admin: Client, out: Output, name: str, team: str) -> None:
    """Create a project, or enable a disabled one."""
    project = admin.call("POST", path("teams", team, "projects"), {"name": name})
    out.done(project, f"Created project {team}/{name}.")


@projects.command()
@click.argument("name")
@_team_option
@yes_option
@admin_command
def disable(admin: Client, out: Output, name: str, team: str, yes: bool) -> None:
    """Disable a project, and revoke its keys."""
    confirm(f"Disable {team}/{name}, and revoke all its keys for good?", yes=yes)
    project = admin.call("DELETE", path("teams", team, "projects", name))
    out.done(project, f"Disabled project {team}/{name}.")
