"""Divides an allocation by recorded use, so that the parts add up to it exactly."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from fairgate.accounting.days import ceiling_ms
from fairgate.accounting.pricing import amount_text
from fairgate.accounting.rollups import money, money_sql
from fairgate.accounting.statement.query import StatementQuery
from fairgate.store import Database


class OrgLine(Struct, frozen=True):
    """Amounts are in 10^-12 GPU-hours. `own + borrowed` is `recorded`, unless scaled down."""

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


async def statement(
    db: Database, query: StatementQuery, shares: Mapping[str, Decimal]
) -> Statement:
    """Has a row for each organisation that is in `shares` or made a request."""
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
    notes = [*_about_the_month(query, uses), *_about_the_use(query, uses, shares)]
    return Statement(query, rows, idle, sum(use.requests for use in uses), notes)


def in_proportion(total: int, weights: Sequence[int]) -> list[int]:
    """Whole parts that add up to `total`, by largest remainder."""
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


def _about_the_month(query: StatementQuery, uses: Sequence[_Use]) -> Iterator[str]:
    if not query.month_given:
        yield f"No month was given, so this is for {query.month}, the last complete one."
    if datetime.now(UTC) < query.end:
        yield f"{query.month} is not over. Allocated hours that are still to come show as idle."
    if not uses:
        where = f" in pool {query.pool}" if query.pool else ""
        yield f"No request was recorded{where} in {query.month}."


def _about_the_use(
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
