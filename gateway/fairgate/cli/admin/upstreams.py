"""`fairgate upstreams`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin.arguments import path
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client

_COLUMNS: Columns = {
    name: name for name in ("model", "name", "url", "healthy", "draining", "inflight")
}

_model_option = click.option("--model", metavar="MODEL", help="If several models use that name.")


@click.group()
def upstreams() -> None:
    """List upstreams, and take them out of service."""


@upstreams.command("list")
@admin_command
def list_upstreams(admin: Client, out: Output) -> None:
    """List upstreams with their health and load."""
    out.listing("upstreams", admin.listing("/upstreams", "upstreams"), _COLUMNS)


@upstreams.command()
@click.argument("name")
@_model_option
@admin_command
def drain(admin: Client, out: Output, name: str, model: str | None) -> None:
    """Send an upstream no new request. Those it has finish."""
    answer = admin.call("PUT", path("upstreams", name, "drain"), model=model)
    out.listing("upstreams", admin.records(answer, "upstreams"), _COLUMNS)


@upstreams.command()
@click.argument("name")
@_model_option
@admin_command
def resume(admin: Client, out: Output, name: str, model: str | None) -> None:
    """Put a drained upstream back in service."""
    answer = admin.call("DELETE", path("upstreams", name, "drain"), model=model)
    out.listing("upstreams", admin.records(answer, "upstreams"), _COLUMNS)
