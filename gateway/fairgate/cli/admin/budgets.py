"""`fairgate budgets`. Amounts travel as text, so that they keep every digit."""

import click

from fairgate.cli.admin.arguments import moment, scope_name
from fairgate.cli.admin.client import Client
from fairgate.cli.admin.connection import admin_command
from fairgate.cli.output import Columns, Output, fields, minute

_COLUMNS: Columns = {
    **fields("kind name model unit period limit soft_limit spent remaining"),
    "resets": lambda budget: minute(budget.get("resets_at")),
    "increase": "increase",
    "until": lambda budget: minute(budget.get("increase_expires_at")),
}
_KINDS = click.Choice(["org", "team", "project", "key", "tag"])
_UNITS = click.Choice(["gpu_hours", "usd", "tokens"])
_EPILOG = "KIND is org, team, project (named TEAM/PROJECT), key (named by its id) or tag."

_kind_argument = click.argument("kind", metavar="KIND", type=_KINDS)
_name_argument = click.argument("name", callback=scope_name)
_model_option = click.option("--model", metavar="MODEL", help="The budget for this model alone.")
_which_unit_option = click.option("--unit", type=_UNITS, help="If there are budgets in several.")


@click.group()
def budgets() -> None:
    """Set, raise, list and delete budgets."""


@budgets.command("list")
@admin_command
def list_budgets(admin: Client, out: Output) -> None:
    """List budgets with what is spent."""
    out.listing("budgets", admin.listing("/budgets", "budgets"), _COLUMNS)


@budgets.command("set", epilog=_EPILOG)
@_kind_argument
@_name_argument
@click.argument("max_cost")
@_model_option
@click.option("--unit", type=_UNITS, help="[default: gpu_hours]")
@click.option("--period", type=click.Choice(["day", "week", "month"]), help="[default: month]")
@click.option("--soft-limit", metavar="AMOUNT", help="Passing it raises an alert.")
@admin_command
def set_budget(admin: Client, out: Output, **budget: str | None) -> None:
    """Set a budget, or replace it with its period and soft limit."""
    out.record(admin.call("PUT", "/budgets", budget), _COLUMNS)


@budgets.command(epilog=_EPILOG)
@_kind_argument
@_name_argument
@click.argument("amount")
@click.option(
    "--expires-at",
    type=moment,
    metavar="WHEN",
    required=True,
    help="A date, an RFC 3339 time or, say, 48h.",
)
@_model_option
@_which_unit_option
@admin_command
def increase(admin: Client, out: Output, **wish: str | None) -> None:
    """Raise a budget for a while. This replaces an earlier increase."""
    out.record(admin.call("POST", "/budgets/increase", wish), _COLUMNS)


@budgets.command(epilog=_EPILOG)
@_kind_argument
@_name_argument
@_model_option
@_which_unit_option
@admin_command
def delete(admin: Client, out: Output, **choice: str | None) -> None:
    """Remove a budget."""
    budget = admin.call("DELETE", "/budgets", None, **choice)
    out.done(budget, f"Deleted the budget of {choice['kind']} {choice['name']}.")
