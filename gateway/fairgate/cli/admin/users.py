"""`fairgate users`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin import people
from fairgate.cli.admin.arguments import confirm, path, yes_option
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.admin.roles import roles
from fairgate.cli.admin.tokens import tokens
from fairgate.cli.output import Columns, Output, minute, state

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client

_COLUMNS: Columns = {
    "name": "name",
    "id": "id",
    "state": state,
    "created": lambda user: minute(user.get("created_at")),
}


@click.group(commands=[roles, tokens, *people.COMMANDS])
def users() -> None:
    """Manage users, their roles and their admin tokens."""


@users.command("list")
@admin_command
def list_users(admin: Client, out: Output) -> None:
    """List users."""
    out.listing("users", admin.listing("/users", "users"), _COLUMNS)


@users.command()
@click.argument("name")
@admin_command
def create(admin: Client, out: Output, name: str) -> None:
    """Create a user without roles, or enable a disabled one."""
    out.done(admin.call("POST", "/users", {"name": name}), f"Created user {name}.")


@users.command()
@click.argument("name")
@yes_option
@admin_command
def disable(admin: Client, out: Output, name: str, yes: bool) -> None:
    """Disable a user, who loses their roles, tokens and keys."""
    confirm(f"Disable {name}, and end their roles, tokens and keys for good?", yes=yes)
    out.done(admin.call("DELETE", path("users", name)), f"Disabled user {name}.")
