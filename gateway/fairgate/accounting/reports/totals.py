"""Adds up the records of a period."""

from datetime import UTC, datetime, timedelta

from msgspec import Struct

from fairgate.accounting.reports.query import GROUPS, Query
from fairgate.store import Database
from fairgate.store.database import Row
from fairgate.wire.errors import invalid

MAX_ROWS = 50_000

# SQLite's integer sums stop at 64 bits, which is only nine million units. So a cost is added up
# as two halves, and they are joined here.
_HALF = 2**32
_TOTALS = ", ".join(
    [
        "COUNT(*), SUM(prompt_tokens), SUM(completion_tokens), SUM(cached_tokens)",
        *(
            f"SUM(cost {operator} {_HALF}) FILTER (WHERE unit = '{unit}')"
            for unit in ("gpu_hours", "usd")
            for operator in "/%"
        ),
        "COUNT(*) FILTER (WHERE estimated)",
    ]
)


class Line(Struct, frozen=True, gc=False):
    """One group's totals. `gpu_hours` and `usd` are in 10^-12 of their unit."""

    group: tuple[str, ...]
    requests: int
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    gpu_hours: int
    usd: int
    estimated: int


class Report(Struct, frozen=True):
    query: Query
    rows: list[Line]


async def spend(db: Database, query: Query) -> Report:
    columns = ", ".join(GROUPS[name] for name in query.group_by)
    rows = await db.scan(
        f"SELECT {columns}, {_TOTALS} FROM usage_records WHERE time_ms >= $1 AND time_ms < $2"
        f" GROUP BY {columns} LIMIT {MAX_ROWS + 1}",
        _ceiling_ms(query.start),
        _ceiling_ms(query.end),
    )
    if len(rows) > MAX_ROWS:
        raise invalid(
            "group_by",
            f"This report has more than {MAX_ROWS} rows. Use fewer groups or a shorter period.",
        )
    lines = [_line(row, len(query.group_by)) for row in rows]
    # Sorted here, since the order of text in SQL depends on the database and its locale.
    return Report(query, sorted(lines, key=lambda line: line.group))


def _line(row: Row, width: int) -> Line:
    totals = [int(value or 0) for value in row[width:]]
    requests, prompt, completion, cached, gpu_high, gpu_low, usd_high, usd_low, estimated = totals
    gpu_hours, usd = gpu_high * _HALF + gpu_low, usd_high * _HALF + usd_low
    return Line(tuple(row[:width]), requests, prompt, completion, cached, gpu_hours, usd, estimated)


def _ceiling_ms(moment: datetime) -> int:
    return -((datetime(1970, 1, 1, tzinfo=UTC) - moment) // timedelta(milliseconds=1))
