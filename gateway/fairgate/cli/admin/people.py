"""The verbs of `fairgate users` that concern a person's provider and their data."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin.arguments import confirm, path, yes_option
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client

_REMAINS: Columns = {
    "export": "export",
    "prefix": "prefix",
    "holds": "holds",
    "from": "first_day",
    "to": "last_day",
    "locked until": lambda remnant: remnant["locked_until"] or "no lock",
}


@click.command("revoke-jwt")
@click.argument("name")
@admin_command
def revoke_jwt(admin: Client, out: Output, name: str) -> None:
    """Refuse a user's access tokens from the provider."""
    key = admin.call("DELETE", path("users", name, "jwt"))
    out.done(key, f"The access tokens of {name} are refused from now on.")


@click.command("restore-jwt")
@click.argument("name")
@admin_command
def restore_jwt(admin: Client, out: Output, name: str) -> None:
    """Accept a user's access tokens again."""
    key = admin.call("PUT", path("users", name, "jwt"))
    out.done(key, f"The access tokens of {name} are accepted again.")


@click.command()
@click.argument("name")
@yes_option
@admin_command
def unbind(admin: Client, out: Output, name: str, yes: bool) -> None:
    """Untie a user from their account at the provider."""
    confirm(f"Give {name}, with their roles, to the next account that has this name?", yes=yes)
    out.done(admin.call("DELETE", path("users", name, "identities")), f"Unbound user {name}.")


@click.command()
@click.argument("name")
@admin_command
def export(admin: Client, out: Output, name: str) -> None:
    """Print everything that is held about a person, as JSON."""
    route = path("users", name, "export")
    dossier = admin.call("GET", route)
    after = dossier.pop("next")
    while after:
        page = admin.call("GET", route, after=after)
        dossier["requests"] += page["requests"]
        dossier["audit"] += page["audit"]
        after = page["next"]
    Output(as_json=True).done(dossier, "")


@click.command()
@click.argument("name")
@yes_option
@admin_command
def erase(admin: Client, out: Output, name: str, yes: bool) -> None:
    """Disable a user and remove what names them, for good."""
    confirm(f"Erase {name}? This cannot be undone.", yes=yes)
    answer = admin.call("POST", path("users", name, "erase"))
    out.done(answer, f"Erased {name}. Their usage stays, under {answer['name']}.")
    if answer["remains"] and not out.as_json:
        click.echo("These exported objects remain:")
        out.table(answer, answer["remains"], _REMAINS)


COMMANDS = (revoke_jwt, restore_jwt, unbind, export, erase)
