"""`fairgate console`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin.connection import connected

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client


@click.command()
@connected
def console(admin: Client) -> None:
    """Print a link that signs a browser in to the console, once."""
    from fairgate.console import sign_in_link

    ticket = admin.call("POST", "/tickets").get("ticket")
    click.echo(sign_in_link(admin.url, str(ticket)))
    click.echo(
        "It works once, within 5 minutes, and gives your rights to whoever opens it.", err=True
    )
