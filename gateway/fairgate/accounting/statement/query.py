"""What a statement is asked for: a month, the hours to split, a pool and a format."""

import re
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from fairgate.config.names import NAME_PATTERN, NAME_RULE
from fairgate.wire.errors import invalid, quoted

FORMATS = ("table", "json", "csv", "parsable2")

_MONTH = re.compile(r"([2-8]\d{3})-(0[1-9]|1[0-2])", re.ASCII)
# sreport may put a percentage after a figure, and a bar on either side.
_HOURS = re.compile(
    r"\|? *(?P<whole>\d{1,12}|[1-9]\d{0,2}(?:,\d{3}){1,3})(?:\.(?P<fraction>\d{1,12}))?"
    r" *(?:(?:gpu[- _]?)?(?:h|hrs?|hours?))? *(?:\(\d+(?:\.\d+)?%\))? *\|?",
    re.ASCII | re.IGNORECASE,
)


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


def parse_statement(
    *,
    month: str | None,
    allocated: str | None,
    pool: str | None,
    format: str | None,  # noqa: A002
) -> StatementQuery:
    """An empty value counts as absent. The defaults are last month, every pool and JSON."""
    chosen = format or "json"
    if chosen not in FORMATS:
        raise invalid("format", f"format is one of {', '.join(FORMATS)}, not {quoted(chosen)}.")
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
