"""Operations that read what has happened: spend, statements and the audit log."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fairgate.wire.admin.fields import PAGING, about
from fairgate.wire.admin.operation import FILTERED, Command, Operation
from fairgate.wire.admin.permissions import Permission

AuditKind = Literal["admin", "auth", "scim", "system", "guardrail", "tool"]

_Text = Annotated[str, Meta(max_length=1024)]
_Moment = Annotated[datetime, Meta(tz=True)]


class PeriodQuery(Struct, frozen=True, rename={"start": "from", "end": "to"}):
    start: str | None = None
    end: str | None = None


class SpendQuery(PeriodQuery, frozen=True):
    group_by: str | None = None
    format: str | None = None


class StatementQuery(Struct, frozen=True):
    allocated: str
    month: str | None = None
    pool: str | None = None
    format: str | None = None


class AuditQuery(Struct, frozen=True, kw_only=True, rename={"from_": "from"}):
    from_: Annotated[Annotated[int, Meta(ge=0, le=2**62)] | None, PAGING] = None
    limit: Annotated[int, Meta(ge=1, le=200), PAGING] = 50
    order: Annotated[Literal["asc", "desc"], PAGING] = "asc"
    kind: AuditKind | None = None
    action: Annotated[
        _Text | None, about("Action", 'Such as key.rotated, or "PUT /admin/budgets".')
    ] = None
    actor: Annotated[_Text | None, about("Who", "A user's name, or an id.")] = None
    target: Annotated[_Text | None, about("Target", "An id, or a part of the path.")] = None
    org: _Text | None = None
    team: _Text | None = None
    request_id: _Text | None = None
    status: Annotated[
        Annotated[int, Meta(ge=0, le=599)] | None, about("Status", metavar="CODE")
    ] = None
    since: Annotated[_Moment | None, about("Since", past=True)] = None
    until: Annotated[_Moment | None, about("Until", past=True)] = None


GET_SPEND = Operation(
    "GET /admin/spend",
    Permission.READ_SPEND,
    "Adds up a period's requests, tokens and costs by the chosen groups.",
    tag="reports",
    query=SpendQuery,
    scoped_to=FILTERED,
    commands=[Command("spend", "Report requests, tokens and costs, as far as you may see.")],
    see="accounting.md#reports",
)
GET_USAGE_CSV = Operation(
    "GET /admin/usage.csv",
    Permission.READ_SPEND,
    "Gives the spend by team and pool as CSV.",
    tag="reports",
    query=PeriodQuery,
    scoped_to=FILTERED,
)
# `fairgate statement` and `fairgate audit verify` read the store, and need no gateway.
GET_STATEMENT = Operation(
    "GET /admin/statement",
    Permission.READ_GATEWAY,
    "Splits a month's allocated GPU-hours into own use, borrowing and idle.",
    tag="reports",
    query=StatementQuery,
    see="accounting.md#statements",
)
LIST_AUDIT = Operation(
    "GET /admin/audit",
    Permission.READ_AUDIT,
    "Lists audit entries. An organisation's admins see only that organisation's.",
    tag="audit",
    query=AuditQuery,
    scoped_to="proxy roles, organisations' admins",
    commands=[Command("audit list", "List entries, oldest first. --json shows them in full.")],
    see="audit.md#reading",
)
VERIFY_AUDIT = Operation(
    "POST /admin/audit/verify",
    Permission.READ_GATEWAY,
    "Checks the log with the gateway's own key, and against the anchor if there is one.",
    tag="audit",
    audited=False,
    form="/ui/audit/verify",
    see="audit.md#verifying",
)
