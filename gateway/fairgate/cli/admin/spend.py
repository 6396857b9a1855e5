"""`fairgate spend`."""

import click

from fairgate.cli.admin.client import Client
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.options import report_options
from fairgate.cli.output import Output, minute, print_document


@click.command()
@report_options
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json", "csv", "parsable2"]),
    help="[default: table]",
)
@admin_command
def spend(
    admin: Client,
    out: Output,
    start: str | None,
    end: str | None,
    group_by: str,
    form: str | None,
) -> None:
    """Report requests, tokens and costs, as far as you may see."""
    if out.as_json and form not in (None, "json"):
        raise click.UsageError(f"Give --json or --format {form}, not both.")
    query = {"from": start, "to": end, "group_by": group_by}
    if form in ("csv", "parsable2"):
        return print_document(admin.download("/spend", format=form, **query))
    out, report = Output(out.as_json or form == "json"), admin.call("GET", "/spend", None, **query)
    rows = admin.records(report, "rows")
    out.note(f"From {minute(report.get('from'))} to {minute(report.get('to'))}")
    out.table(report, rows, {name: name for row in rows[:1] for name in row}, empty="No use.")
