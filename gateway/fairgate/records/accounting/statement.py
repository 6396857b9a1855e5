"""Splits the GPU-hours that Slurm charged for a month into own use, borrowing and idle.

The parts add up exactly to the allocation in every format: in the rounded table for people, and in
JSON, CSV and parsable2, which carry every digit.
"""

import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

import msgspec
from msgspec import Struct

from fairgate.infra.config.values import NAME_PATTERN, NAME_RULE
from fairgate.infra.store import Database
from fairgate.records.accounting.pricing import PARTS_PER_UNIT, amount_text
from fairgate.records.accounting.reports import formats
from fairgate.records.accounting.reports.query import check_format
from fairgate.records.accounting.rollups import ceiling_ms, money, money_sql
from fairgate.wire.errors import invalid, quoted

FORMATS = ("table", "json", "csv", "parsable2")
CONTENT_TYPES = formats.CONTENT_TYPES | {"table": "text/plain; charset=utf-8"}

_MONTH = re.compile(r"([2-8]\d{3})-(0[1-9]|1[0-2])", re.ASCII)
# sreport may put a percentage after a figure, and a bar on either side.
_HOURS = re.compile(
    r"\|? *(?P<whole>\d{1,12}|[1-9]\d{0,2}(?:,\d{3}){1,3})(?:\.(?P<fraction>\d{1,12}))?"
    r" *(?:(?:gpu[- _]?)?(?:h|hrs?|hours?))? *(?:\(\d+(?:\.\d+)?%\))? *\|?",
    re.ASCII | re.IGNORECASE,
)

_NUMBERS = ("share", "entitled", "own", "borrowed", "gpu_hours", "recorded")
# No organisation can have these names.
_IDLE, _TOTAL = "(idle)", "(total)"


class StatementQuery(Struct, frozen=True):
    start: datetime  # the month's first moment, in UTC
    month_given: bool
    allocated: int  # in 10^-12 GPU-hours
    pool: str | None
    format: str

    @property
    def month(self) -> str:
        return f"{self.start:%Y-%m}"

    @property
    def end(self) -> datetime:
        return (self.start + timedelta(days=32)).replace(day=1)


class OrgLine(Struct, frozen=True):
    """One organisation's part.

    Amounts are in 10^-12 GPU-hours. `own + borrowed` is `recorded`, unless scaled down.
    """

    org: str
    share: Decimal
    entitled: int
    own: int
    borrowed: int
    recorded: int


class Statement(Struct, frozen=True):
    query: StatementQuery
    rows: list[OrgLine]
    idle: int
    requests: int
    notes: list[str]

    @property
    def recorded(self) -> int:
        return sum(line.recorded for line in self.rows)


class _Use(Struct, frozen=True):
    org: str
    model: str
    pool: str
    borrowed: bool
    requests: int
    unpriced: int
    gpu_hours: int
    usd: int


def parse_statement(
    *,
    month: str | None,
    allocated: str | None,
    pool: str | None,
    format: str | None,  # noqa: A002
) -> StatementQuery:
    """Checks a statement's parameters, or raises a 400.

    An empty value counts as absent. The defaults are last month, every pool and JSON.
    """
    chosen = check_format(format or "json", FORMATS)
    if pool and not NAME_PATTERN.fullmatch(pool):
        raise invalid("pool", f"A pool's name is {NAME_RULE}, not {quoted(pool)}.")
    start = _month(month) if month else _last_month()
    return StatementQuery(start, bool(month), _hours(allocated or ""), pool or None, chosen)


def _month(text: str) -> datetime:
    if match := _MONTH.fullmatch(text):
        return datetime(int(match[1]), int(match[2]), 1, tzinfo=UTC)
    raise invalid("month", f"month is a year and a month, such as 2026-09, not {quoted(text)}.")


def _last_month() -> datetime:
    last_day = datetime.now(UTC).replace(day=1) - timedelta(days=1)
    return datetime(last_day.year, last_day.month, 1, tzinfo=UTC)


def _hours(text: str) -> int:
    """Parses hours as people paste them from sreport, and refuses what could be misread."""
    match = _HOURS.fullmatch(text.strip())
    if match is None:
        raise invalid(
            "allocated",
            f"allocated is one number of GPU-hours, such as 5952 or 5952.5, not {quoted(text)}."
            " sreport prints minutes unless it is given -t hours.",
        )
    whole, fraction = match["whole"], match["fraction"] or ""
    if whole.count(",") == 1 and not fraction:
        raise invalid(
            "allocated",
            f"allocated is ambiguous: {whole} may be {whole.replace(',', '')} or"
            f" {whole.replace(',', '.')} hours. Write the one that you mean.",
        )
    if parts := int(whole.replace(",", "") + fraction.ljust(12, "0")):
        return parts
    raise invalid("allocated", "allocated must be more than 0 hours.")


async def statement(
    db: Database, query: StatementQuery, shares: Mapping[str, Decimal]
) -> Statement:
    """Divides the allocation, with a row for each organisation in `shares` or with requests."""
    uses = await _uses(db, query)
    hours: Counter[tuple[str, bool]] = Counter()
    for use in uses:
        hours[use.org, use.borrowed] += use.gpu_hours
    orgs = sorted({*shares, *(use.org for use in uses)})
    recorded = [hours[org, borrowed] for org in orgs for borrowed in (False, True)]
    idle = max(0, query.allocated - sum(recorded))
    charged = in_proportion(query.allocated - idle, recorded)
    rows = []
    for org, own, borrowed in zip(orgs, charged[::2], charged[1::2], strict=True):
        share = shares.get(org, Decimal(0))
        entitled = int(Fraction(share) * query.allocated)
        used = hours[org, False] + hours[org, True]
        rows.append(OrgLine(org, share, entitled, own, borrowed, used))
    notes = [*_month_notes(query, uses), *_usage_notes(query, uses, shares)]
    return Statement(query, rows, idle, sum(use.requests for use in uses), notes)


def in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Splits `total` by weight into whole parts that add up to it, by largest remainder."""
    whole = sum(weights) or 1
    parts = [total * weight // whole for weight in weights]
    by_remainder = sorted(range(len(parts)), key=lambda n: -(total * weights[n] % whole))
    for n in by_remainder[: total - sum(parts)]:
        parts[n] += 1
    return parts


async def _uses(db: Database, query: StatementQuery) -> list[_Use]:
    rows = await db.scan(
        f"SELECT org, model, pool, borrowed, SUM(requests), SUM(unpriced), {money_sql()}"
        " FROM usage_days WHERE day_ms >= $1 AND day_ms < $2 AND counts"
        " GROUP BY org, model, pool, borrowed",
        ceiling_ms(query.start),
        ceiling_ms(query.end),
    )
    return [
        _Use(org, model, pool, bool(borrowed), int(requests), int(unpriced), *money(cost))
        for org, model, pool, borrowed, requests, unpriced, *cost in rows
        if query.pool in (None, pool)
    ]


def _month_notes(query: StatementQuery, uses: Sequence[_Use]) -> Iterator[str]:
    if not query.month_given:
        yield f"No month was given, so this is for {query.month}, the last complete one."
    if datetime.now(UTC) < query.end:
        yield f"{query.month} is not over. Allocated hours that are still to come show as idle."
    if not uses:
        where = f" in pool {query.pool}" if query.pool else ""
        yield f"No request was recorded{where} in {query.month}."


def _usage_notes(
    query: StatementQuery, uses: Sequence[_Use], shares: Mapping[str, Decimal]
) -> Iterator[str]:
    if (recorded := sum(use.gpu_hours for use in uses)) > query.allocated:
        yield (
            f"Recorded use is {amount_text(recorded)} GPU-hours, which is more than the"
            f" {amount_text(query.allocated)} allocated. Own use and borrowing are all scaled down"
            " by one factor to fit, and nothing is idle. Check the allocation and the prices."
        )
    if unpriced := [use for use in uses if use.unpriced]:
        yield (
            f"Requests that used tokens but had no price: {sum(use.unpriced for use in unpriced)},"
            f" on {_models(unpriced)}. Any GPU time that they took shows as idle."
        )
    if in_usd := [use for use in uses if use.usd]:
        yield (
            f"Use priced in USD is left out: {amount_text(sum(use.usd for use in in_usd))} USD,"
            f" on {_models(in_usd)}. Any GPU time that it took shows as idle."
        )
    if unpooled := [use for use in uses if use.gpu_hours and not use.pool]:
        yield f"GPU-hours outside any pool count as own use: {_models(unpooled)}."
    if unknown := sorted({use.org for use in uses} - set(shares)):
        yield f"Not in the configuration, and so shown with no share: {', '.join(unknown)}."


def _models(uses: Sequence[_Use]) -> str:
    return ", ".join(sorted({use.model for use in uses}))


def render_statement(statement: Statement) -> bytes:
    """Encodes it in the query's format. "csv" and "parsable2" leave out the notes."""
    form = statement.query.format
    if form == "json":
        return _json(statement)
    if form == "table":
        return "".join(line + "\n" for line in _table(statement)).encode()
    month = statement.query.month
    rows = [[month, line.org, *_numbers(line)] for line in statement.rows]
    rows.append([month, _IDLE, "0", "0", "0", "0", amount_text(statement.idle), "0"])
    return formats.delimited(["month", "org", *_NUMBERS], rows, form, names=2)


def _numbers(line: OrgLine) -> list[str]:
    amounts = (line.entitled, line.own, line.borrowed, line.own + line.borrowed, line.recorded)
    return [f"{line.share:f}", *map(amount_text, amounts)]


def _json(statement: Statement) -> bytes:
    query = statement.query
    totals = {"allocated": query.allocated, "recorded": statement.recorded, "idle": statement.idle}
    rows = [
        {"org": line.org, **dict(zip(_NUMBERS, map(msgspec.Raw, _numbers(line)), strict=True))}
        for line in statement.rows
    ]
    document = {
        "month": query.month,
        "pool": query.pool,
        **{name: msgspec.Raw(amount_text(amount)) for name, amount in totals.items()},
        "scaled": statement.recorded > query.allocated,
        "rows": rows,
        "notes": statement.notes,
    }
    return msgspec.json.encode(document) + b"\n"


def _table(statement: Statement) -> Iterator[str]:
    query = statement.query
    pools = f"pool {query.pool}" if query.pool else "all pools"
    yield f"{amount_text(query.allocated)} GPU-hours allocated in {query.month} (UTC), {pools}"
    yield ""
    rows = [["Organisation", "Share", "Entitled", "Own", "Borrowed", "GPU-hours"]]
    rows += _rounded_rows(statement)
    # Padded here, not by the CLI's table helper: `GET /admin/statement` serves the same bytes.
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
    for note in statement.notes:
        yield ""
        yield textwrap.fill(note, 100, break_long_words=False, break_on_hyphens=False)


def _rounded_rows(statement: Statement) -> Iterator[list[str]]:
    """The table's rows, rounded together so that they still add up to the allocation."""
    allocated, lines = statement.query.allocated, statement.rows
    places = max(2, len(amount_text(allocated).partition(".")[2]))
    step = PARTS_PER_UNIT // 10**places

    def cells(*steps: int) -> Sequence[str]:
        return [f"{count // 10**places}.{count % 10**places:0{places}}" for count in steps]

    exact = [part for line in lines for part in (line.own, line.borrowed)]
    idle, *used = in_proportion(allocated // step, [statement.idle, *exact])
    owns, borrowings = used[::2], used[1::2]
    entitlements = [line.entitled // step for line in lines]
    for line, entitled, own, borrowed in zip(lines, entitlements, owns, borrowings, strict=True):
        yield [line.org, _percent(line.share), *cells(entitled, own, borrowed, own + borrowed)]
    yield [_IDLE, "", "", "", "", *cells(idle)]
    shares = _percent(sum((line.share for line in lines), Decimal(0)))
    yield [_TOTAL, shares, *cells(sum(entitlements), sum(owns), sum(borrowings), sum(used) + idle)]


def _percent(share: Decimal) -> str:
    return f"{share:.2%}"
