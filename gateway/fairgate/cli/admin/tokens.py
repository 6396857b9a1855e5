"""`fairgate users tokens`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin.arguments import not_a_secret, path
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output, minute, state

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client

_COLUMNS: Columns = {
    "id": "id",
    "name": "name",
    "prefix": "prefix",
    "state": state,
    "created": lambda token: minute(token.get("created_at")),
}


@click.group()
def tokens() -> None:
    """Create, list and revoke a user's admin tokens."""


@tokens.command("list")
@click.argument("user")
@admin_command
def list_tokens(admin: Client, out: Output, user: str) -> None:
    """List a user's tokens."""
    out.listing("tokens", admin.listing(path("users", user, "tokens"), "tokens"), _COLUMNS)


@tokens.command()
@click.argument("user")
@click.option("--name", metavar="TEXT", help="A label.")
@admin_command
def create(admin: Client, out: Output, user: str, name: str | None) -> None:
    """Create a token, and print its secret."""
    token = admin.new_secret(path("users", user, "tokens"), {"name": name}, "token")
    out.secret(token, "token", f"Created {token['id']} for {user}.")


@tokens.command()
@click.argument("user")
@click.argument("token_id", metavar="ID", type=not_a_secret)
@admin_command
def revoke(admin: Client, out: Output, user: str, token_id: str) -> None:
    """Revoke a token."""
    out.done(admin.call("DELETE", path("users", user, "tokens", token_id)), f"Revoked {token_id}.")
