"""`fairgate orgs`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin.arguments import confirm, path, yes_option
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output, state

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client

_COLUMNS: Columns = {"name": "name", "share": "share", "state": state}


@click.group()
def orgs() -> None:
    """Create, list and disable organisations."""


@orgs.command("list")
@admin_command
def list_orgs(admin: Client, out: Output) -> None:
    """List organisations with their shares."""
    out.listing("orgs", admin.listing("/orgs", "orgs"), _COLUMNS)


@orgs.command()
@click.argument("name")
@admin_command
def create(admin: Client, out: Output, name: str) -> None:
    """Create an organisation, or enable a disabled one.

    It only borrows, until the configuration gives it a share.
    """
    out.done(admin.call("POST", "/orgs", {"name": name}), f"Created organisation {name}.")


@orgs.command()
@click.argument("name")
@yes_option
@admin_command
def disable(admin: Client, out: Output, name: str, yes: bool) -> None:
    """Disable an organisation and its teams, and revoke its keys."""
    confirm(f"Disable {name}, and revoke all its keys for good?", yes=yes)
    out.done(admin.call("DELETE", path("orgs", name)), f"Disabled organisation {name}.")
