"""Operations on budgets. Amounts are decimals, so that they keep every digit."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fairgate.wire.admin.fields import Page, about
from fairgate.wire.admin.operation import FILTERED, Command, Operation
from fairgate.wire.admin.permissions import Permission
from fairgate.wire.errors import invalid

Kind = Literal["org", "team", "project", "key", "tag"]
Unit = Literal["gpu_hours", "usd", "tokens"]
Period = Literal["day", "week", "month"]
Identity = tuple[Kind, str, str, Unit]  # kind, name, model, unit

MAX_AMOUNT = 10**15
MAX_EXPONENT = 64
MAX_INCREASE_DAYS = 366
MAX_ENTITLED = 200

_Model = Annotated[str, about("Model", "The budget for this model alone.")]
_WhichUnit = Annotated[Unit | None, about("Unit", "If there are budgets in several.")]

_KINDS = "KIND is org, team, project (named TEAM/PROJECT), key (named by its id) or tag."
_SETTERS = (
    "`org`, `tag`: proxy admins. `team`: the organisation's admins."
    " `project`, `key`: the team's admins"
)


class NewBudget(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: Annotated[Kind, about("Applies to")]
    name: Annotated[
        str,
        about("Name", "A project is written team/project. A key goes by its id."),
    ]
    model: _Model = ""
    unit: Unit = "gpu_hours"
    period: Period = "month"
    max_cost: Annotated[Decimal, about("Limit", "Requests are refused past it.")]
    soft_limit: Annotated[Decimal | None, about("Soft limit", "Passing it raises an alert.")] = None
    orgs: Annotated[
        tuple[str, ...],
        Meta(max_length=MAX_ENTITLED),
        about("Organisations", "For a tag: those that may charge it.", flag="--org"),
    ] = ()
    teams: Annotated[
        tuple[str, ...],
        Meta(max_length=MAX_ENTITLED),
        about("Teams", "For a tag: single teams that may charge it.", flag="--team"),
    ] = ()

    @property
    def identity(self) -> Identity:
        return self.kind, self.name, self.model, self.unit

    @property
    def label(self) -> str:
        return f"{self.kind} '{self.name}'" + (f" for model '{self.model}'" if self.model else "")

    @property
    def entitled(self) -> str:
        """Who may charge a tag's budget, in words. Empty for other kinds, and for nobody."""
        return ", ".join([*self.orgs, *(f"team {team}" for team in self.teams)])

    def admits(self, org: str, team: str) -> bool:
        """Says whether a request of this team may charge the budget, if it is in its scope."""
        return self.kind != "tag" or org in self.orgs or team in self.teams

    def check(self) -> None:
        """Raises the refusal for an amount that is out of range, or a misplaced list."""
        if self.kind != "tag" and self.entitled:
            param = "orgs" if self.orgs else "teams"
            raise invalid(param, f"'{param}' is only for the budget of a tag.")
        _check_amount("max_cost", self.max_cost)
        if self.soft_limit is not None:
            _check_amount("soft_limit", self.soft_limit)
            if self.soft_limit > self.max_cost:
                raise invalid("soft_limit", "'soft_limit' cannot be above 'max_cost'.")


class Increase(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kind: Kind
    name: str
    model: _Model = ""
    unit: _WhichUnit = None
    amount: Annotated[Decimal, about("Extra amount")]
    expires_at: Annotated[datetime, Meta(tz=True), about("Last day", "When the increase lapses.")]

    def check(self) -> None:
        """Raises the refusal for an amount or a time that is out of range."""
        _check_amount("amount", self.amount)
        now = datetime.now(UTC)
        if not now < self.expires_at <= now + timedelta(days=MAX_INCREASE_DAYS):
            raise invalid("expires_at", "'expires_at' must be in the future, and within a year.")


class BudgetChoice(Struct, frozen=True):
    kind: Kind
    name: str
    model: _Model = ""
    unit: _WhichUnit = None


class BudgetQuery(Page, frozen=True, kw_only=True):
    kind: Annotated[Kind | None, about("Kind", "Only the budgets of this kind.")] = None
    name: Annotated[str | None, about("Name", "Only the budgets of this name.")] = None


def _check_amount(name: str, amount: Decimal) -> None:
    in_range = amount.is_finite() and 0 <= amount <= MAX_AMOUNT and round(amount, 12) == amount
    # Amounts are stored with every digit, and 0e-999999999 has a gigabyte of them.
    if not in_range or abs(int(amount.as_tuple().exponent)) > MAX_EXPONENT:
        raise invalid(name, f"'{name}' must be from 0 to 10^15, with at most 12 decimals.")


LIST_BUDGETS = Operation(
    "GET /admin/budgets",
    Permission.READ_BUDGETS,
    "Lists budgets, with what is spent and the limit that is in effect.",
    tag="budgets",
    query=BudgetQuery,
    scoped_to=FILTERED,
    commands=[Command("budgets list", "List budgets with what is spent.", listing="budgets")],
    see="budgets.md#budgets",
)
SET_BUDGET = Operation(
    "PUT /admin/budgets",
    Permission.WRITE_BUDGETS,
    "Sets a budget.",
    tag="budgets",
    body=NewBudget,
    scoped_to=_SETTERS,
    commands=[
        Command(
            "budgets set",
            "Set a budget, or replace it with its period and soft limit.",
            arguments="kind name max_cost",
            epilog=f"{_KINDS} Without --org and --team, a tag keeps those who may charge it;"
            " at first, that is the organisation that uses it.",
        )
    ],
    form="/ui/budgets/set",
)
INCREASE_BUDGET = Operation(
    "POST /admin/budgets/increase",
    Permission.WRITE_BUDGETS,
    "Raises a budget's limit for a while.",
    tag="budgets",
    body=Increase,
    scoped_to="whoever may set it",
    commands=[
        Command(
            "budgets increase",
            "Raise a budget for a while. This replaces an earlier increase.",
            arguments="kind name amount",
            epilog=_KINDS,
        )
    ],
    form="/ui/budgets/raise",
)
DELETE_BUDGET = Operation(
    "DELETE /admin/budgets",
    Permission.WRITE_BUDGETS,
    "Removes a budget.",
    tag="budgets",
    query=BudgetChoice,
    scoped_to="whoever may set it",
    commands=[
        Command(
            "budgets delete",
            "Remove a budget.",
            arguments="kind name",
            done="Deleted the budget of {kind} {name}.",
            epilog=_KINDS,
        )
    ],
    form="/ui/budgets/delete",
)
