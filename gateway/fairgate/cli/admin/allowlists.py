"""`fairgate allowlists`."""

import click

from fairgate.cli.admin.arguments import scope_name
from fairgate.cli.admin.client import Client
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output

_COLUMNS: Columns = {"kind": "kind", "name": "name", "networks": "cidrs"}
_EPILOG = "KIND is org, team or key (named by its id)."

_kind_argument = click.argument("kind", metavar="KIND", type=click.Choice(["org", "team", "key"]))
_name_argument = click.argument("name", callback=scope_name)


@click.group()
def allowlists() -> None:
    """Restrict the networks from which keys work."""


@allowlists.command("list")
@admin_command
def list_allowlists(admin: Client, out: Output) -> None:
    """List allow-lists."""
    out.listing("allowlists", admin.listing("/allowlists", "allowlists"), _COLUMNS)


@allowlists.command("set", epilog=_EPILOG)
@_kind_argument
@_name_argument
@click.argument("cidrs", nargs=-1, required=True)
@admin_command
def set_allowlist(admin: Client, out: Output, **allowlist: object) -> None:
    """Allow these networks or addresses and no others."""
    out.record(admin.call("PUT", "/allowlists", allowlist), _COLUMNS)


@allowlists.command(epilog=_EPILOG)
@_kind_argument
@_name_argument
@admin_command
def delete(admin: Client, out: Output, kind: str, name: str) -> None:
    """Remove an allow-list."""
    answer = admin.call("PUT", "/allowlists", {"kind": kind, "name": name, "cidrs": []})
    out.done(answer, f"Deleted the allow-list of {kind} {name}.")
