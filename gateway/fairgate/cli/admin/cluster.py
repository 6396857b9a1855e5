"""`fairgate fairshare` and `fairgate upstreams`."""

import click

from fairgate.cli.admin.arguments import path
from fairgate.cli.admin.client import Client
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output, fields

_SHARES: Columns = {
    **fields("pool capacity org share reserved inflight borrowing paused queued rank"),
    "step time": lambda org: _percent(org.get("step_time_part")),
    "kv": lambda org: _percent(org.get("kv_part")),
}
_UPSTREAMS = fields("model name url healthy draining inflight")

_model_option = click.option("--model", metavar="MODEL", help="If several models use that name.")


def _percent(part: object) -> str | None:
    return None if part is None else f"{float(str(part)):.0%}"


@click.command()
@admin_command
def fairshare(admin: Client, out: Output) -> None:
    """Show who holds, borrows, is paused and waits in each pool now."""
    answer = admin.call("GET", "/fairshare")
    rows = [
        {"pool": pool.get("pool"), "capacity": pool.get("capacity")} | org
        for pool in admin.records(answer, "pools")
        for org in admin.records(pool, "orgs")
    ]
    out.table(answer, rows, _SHARES, empty="No pools.")


@click.group()
def upstreams() -> None:
    """List upstreams, and take them out of service."""


@upstreams.command("list")
@admin_command
def list_upstreams(admin: Client, out: Output) -> None:
    """List upstreams with their health and load."""
    out.listing("upstreams", admin.listing("/upstreams", "upstreams"), _UPSTREAMS)


@upstreams.command()
@click.argument("name")
@_model_option
@admin_command
def drain(admin: Client, out: Output, name: str, model: str | None) -> None:
    """Send an upstream no new request. Those it has finish."""
    answer = admin.call("PUT", path("upstreams", name, "drain"), model=model)
    out.listing("upstreams", admin.records(answer, "upstreams"), _UPSTREAMS)


@upstreams.command()
@click.argument("name")
@_model_option
@admin_command
def resume(admin: Client, out: Output, name: str, model: str | None) -> None:
    """Put a drained upstream back in service."""
    answer = admin.call("DELETE", path("upstreams", name, "drain"), model=model)
    out.listing("upstreams", admin.records(answer, "upstreams"), _UPSTREAMS)
