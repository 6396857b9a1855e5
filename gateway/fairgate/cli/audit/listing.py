"""`fairgate audit list`."""

from datetime import UTC, datetime, timedelta
from typing import get_args

import click

from fairgate.cli.admin.arguments import moment
from fairgate.cli.admin.client import Client
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output, Record
from fairgate.config.schema.audit import Kind
from fairgate.config.values import parse_duration

PAGE = 200

_COLUMNS: Columns = {
    "seq": "seq",
    "time": lambda entry: f"{str(entry.get('time'))[:19]}Z",
    "actor": lambda entry: entry.get("actor_name") or entry.get("actor"),
    "action": lambda entry: entry.get("change") or entry.get("action"),
    "target": "target",
    "status": lambda entry: entry.get("status") or None,
    "org": "org",
    "address": "address",
}


def _past(text: str) -> str:
    """A date, a time, or how long ago."""
    if text[4:5] == "-":
        return moment(text)
    return (datetime.now(UTC) - timedelta(seconds=parse_duration(text))).isoformat()


@click.command("list")
@click.option("--kind", type=click.Choice(get_args(Kind)))
@click.option("--action", help='Such as key.rotated, or "PUT /admin/budgets".')
@click.option("--actor", help="A user's name, or an id.")
@click.option("--target", help="An id, or a part of the path.")
@click.option("--org")
@click.option("--team")
@click.option("--request-id")
@click.option("--status", type=int, metavar="CODE")
@click.option("--since", type=_past, metavar="WHEN", help="A date, a time, or how long ago: 24h.")
@click.option("--until", type=_past, metavar="WHEN")
@click.option(
    "--from",
    "start",
    type=click.IntRange(1),
    metavar="SEQ",
    help="Start at this entry.  [default: the newest ones]",
)
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True)
@admin_command
def list_entries(admin: Client, out: Output, start: int | None, limit: int, **only: object) -> None:
    """List entries, oldest first. --json shows them in full."""
    order, step = ("desc", -1) if start is None else ("asc", 1)
    entries: list[Record] = []
    while size := min(PAGE, limit - len(entries)):
        query = only | {"from": start, "order": order, "limit": size}
        page = admin.decode(admin.download("/audit", **query), list[Record])
        entries += page[:size]
        if len(page) < size:
            break
        start = admin.field(page[-1], "seq", int) + step
    out.listing("entries", entries[::step], _COLUMNS)
