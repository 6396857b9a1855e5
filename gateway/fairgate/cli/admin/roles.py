"""`fairgate users roles` and `fairgate whoami`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin.arguments import path
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client

_ROLES = ("proxy_admin", "proxy_viewer", "org_admin", "team_admin", "member", "viewer")
_COLUMNS: Columns = {"role": "role", "org": "org", "team": "team"}

_role_argument = click.argument("role", metavar="ROLE", type=click.Choice(_ROLES))
_org_option = click.option("--org", metavar="ORG", help="For org_admin or viewer.")
_team_option = click.option("--team", metavar="TEAM", help="For team_admin, member or viewer.")
_EPILOG = f"ROLE is one of {', '.join(_ROLES)}."


@click.command()
@admin_command
def whoami(admin: Client, out: Output) -> None:
    """Show whose token this is, and their roles."""
    caller = admin.call("GET", "/whoami")
    who = {"user": caller.get("name"), "id": caller.get("id")}
    rows = [who | role for role in admin.records(caller, "roles") or [{"role": "(none)"}]]
    out.table(caller, rows, {"user": "user", "id": "id", **_COLUMNS})


@click.group()
def roles() -> None:
    """Grant, list and remove a user's roles."""


@roles.command("list")
@click.argument("user")
@admin_command
def list_roles(admin: Client, out: Output, user: str) -> None:
    """List a user's roles."""
    out.listing("roles", admin.listing(path("users", user, "roles"), "roles"), _COLUMNS)


@roles.command(epilog=_EPILOG)
@click.argument("user")
@_role_argument
@_org_option
@_team_option
@admin_command
def grant(admin: Client, out: Output, user: str, **role: str | None) -> None:
    """Grant a role."""
    answer = admin.call("PUT", path("users", user, "roles"), role)
    out.done(answer, f"{user} is now {_describe(**role)}.")


@roles.command(epilog=_EPILOG)
@click.argument("user")
@_role_argument
@_org_option
@_team_option
@admin_command
def remove(admin: Client, out: Output, user: str, **role: str | None) -> None:
    """Remove a role. A user who leaves a team loses their keys in it."""
    answer = admin.call("DELETE", path("users", user, "roles"), None, **role)
    out.done(answer, f"{user} is no longer {_describe(**role)}.")


def _describe(role: str | None, org: str | None, team: str | None) -> str:
    return f"{role} of {team or org or 'the gateway'}"
