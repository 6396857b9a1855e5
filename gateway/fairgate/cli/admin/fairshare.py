"""`fairgate fairshare`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output

if TYPE_CHECKING:
    from fairgate.cli.admin.client import Client

_FIELDS = (
    "pool",
    "capacity",
    "org",
    "share",
    "reserved",
    "inflight",
    "borrowing",
    "queued",
    "rank",
)
_COLUMNS: Columns = {name: name for name in _FIELDS}


@click.command()
@admin_command
def fairshare(admin: Client, out: Output) -> None:
    """Show who holds, borrows and waits for each pool now."""
    answer = admin.call("GET", "/fairshare")
    rows = [
        {"pool": pool.get("pool"), "capacity": pool.get("capacity")} | org
        for pool in admin.records(answer, "pools")
        for org in admin.records(pool, "orgs")
    ]
    out.table(answer, rows, _COLUMNS, empty="No pools.")
