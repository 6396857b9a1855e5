"""The SQL of a report: over roll-ups for whole days, and over records for parts of a day.

Both take the period as `$1` and `$2`, and give the groups followed by the same sums.
"""

from collections.abc import Sequence

from fairgate.accounting.days import DAY_MS
from fairgate.accounting.reports.query import GROUPS
from fairgate.accounting.rollups import HALF, money_sql

_COUNTS = ("requests", "estimated", "prompt_tokens", "completion_tokens", "cached_tokens")
_OF_ROLLUPS = ", ".join([*(f"SUM({column})" for column in _COUNTS), money_sql()])
_OF_RECORDS = ", ".join(
    [
        "COUNT(*), COUNT(*) FILTER (WHERE estimated)",
        "SUM(prompt_tokens), SUM(completion_tokens), SUM(cached_tokens)",
        money_sql(f"cost / {HALF}", f"cost % {HALF}"),
    ]
)
_SUM_NAMES = (*_COUNTS, "gpu_high", "gpu_low", "usd_high", "usd_low")
_RECORD_COLUMNS = GROUPS | {"day": f"time_ms - time_ms % {DAY_MS}", "tag": "tags || ','"}


def from_rollups(group_by: Sequence[str], condition: str) -> str:
    columns = ", ".join(GROUPS[name] for name in group_by)
    once = "" if "tag" in group_by else " AND counts"
    return (
        f"SELECT {columns}, {_OF_ROLLUPS} FROM usage_days"
        f" WHERE day_ms >= $1 AND day_ms < $2 AND {condition}{once} GROUP BY {columns}"
    )


def from_records(group_by: Sequence[str], condition: str) -> str:
    columns = ", ".join(_RECORD_COLUMNS[name] for name in group_by)
    sql = (
        f"SELECT {columns}, {_OF_RECORDS} FROM usage_records"
        f" WHERE time_ms >= $1 AND time_ms < $2 AND {condition} GROUP BY {columns}"
    )
    return _under_each_tag(sql, group_by) if "tag" in group_by else sql


def _under_each_tag(by_tag_list: str, group_by: Sequence[str]) -> str:
    """Repeats the row for "a,b," as one for "b,", and then groups by each list's first tag."""
    columns = [GROUPS[name] for name in group_by]

    def with_tag(expression: str) -> str:
        return ", ".join(expression if column == "tag" else column for column in columns)

    first = with_tag("substr(tag, 1, STRPOS(tag, ',') - 1)")
    rest = with_tag("substr(tag, STRPOS(tag, ',') + 1)")
    sums = ", ".join(_SUM_NAMES)
    return (
        f"WITH RECURSIVE lists ({', '.join(columns)}, {sums}) AS ({by_tag_list} UNION ALL"
        f" SELECT {rest}, {sums} FROM lists WHERE STRPOS(tag, ',') < length(tag))"
        f" SELECT {first}, {', '.join(f'SUM({name})' for name in _SUM_NAMES)}"
        f" FROM lists GROUP BY {first}"
    )
