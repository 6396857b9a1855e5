"""`fairgate export`: a spend report straight from the store."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fairgate.cli import records
from fairgate.cli.options import report_options

if TYPE_CHECKING:
    from fairgate.accounting.reports import Query, Report
    from fairgate.store import Database


@click.command()
@records.config_option
@records.state_dir_option
@report_options
@click.option(
    "--format",
    "form",
    type=click.Choice(["json", "csv", "parsable2"]),
    default="csv",
    show_default=True,
)
def export(
    config: Path | None,
    state_dir: Path | None,
    start: str | None,
    end: str | None,
    group_by: str,
    form: str,
) -> None:
    """Print a spend report. The gateway may be running or stopped."""
    from fairgate.accounting.reports import parse_query, render

    with records.clear_errors():
        query = parse_query(start=start, end=end, group_by=group_by, format=form)
        source = records.find_source(config, state_dir)
        report = records.read(source, lambda db: _report(db, query))
    click.echo(render(report, form), nl=False)


async def _report(db: Database, query: Query) -> Report:
    from fairgate.accounting.reports import spend, user_ids, with_user_names
    from fairgate.tenancy.users import names_of

    report = await spend(db, query)
    return with_user_names(report, await names_of(db, user_ids(report)))
