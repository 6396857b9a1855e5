"""`fairgate whoami` and `fairgate console`."""

import click

from fairgate.cli.admin.client import Client
from fairgate.cli.admin.connection import admin_command, connected
from fairgate.cli.output import Output, fields


@click.command()
@admin_command
def whoami(admin: Client, out: Output) -> None:
    """Show whose token this is, and their roles."""
    caller = admin.call("GET", "/whoami")
    who = {"user": caller.get("name"), "id": caller.get("id")}
    rows = [who | role for role in admin.records(caller, "roles") or [{"role": "(none)"}]]
    out.table(caller, rows, fields("user id role org team"))


@click.command()
@connected
def console(admin: Client) -> None:
    """Print a link that signs a browser in to the console, once."""
    from fairgate.admin.console import sign_in_link

    ticket = admin.field(admin.call("POST", "/tickets"), "ticket", str)
    click.echo(sign_in_link(admin.url, ticket))
    click.echo(
        "It works once, within 5 minutes, and gives your rights to whoever opens it.", err=True
    )
