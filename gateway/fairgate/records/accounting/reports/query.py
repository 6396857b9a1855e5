"""Parses a report's period, groups and format, and restricts it to what its reader may see."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from msgspec import Struct

from fairgate.wire.errors import invalid, quoted

# Each group's column in the roll-ups.
GROUPS = {
    "org": "org",
    "team": "team",
    "project": "project",
    "key": "key_id",
    "model": "model",
    "pool": "pool",
    "tag": "tag",
    "user": "user_id",
    "day": "day_ms",
    "borrowed": "borrowed",
}
FORMATS = ("json", "csv", "parsable2")

# A blank may stand for the offset's "+", which is what an unescaped one becomes in a URL.
_MOMENT = re.compile(
    r"(\d{4}-\d\d-\d\d)(?:[T ](\d\d:\d\d:\d\d(?:\.\d+)?)(Z|[-+ ]\d\d:[0-5]\d))?", re.ASCII
)


class Query(Struct, frozen=True):
    """A report's parameters. `start` is included and `end` is not; both are in UTC."""

    start: datetime
    end: datetime
    group_by: tuple[str, ...]
    format: str
    team_added: bool = False  # "team" was not asked for, and is last in `group_by`


class Visibility(Struct, frozen=True):
    """The usage that a reader may see: requests that match any of the three sets."""

    orgs: frozenset[str] = frozenset()
    teams: frozenset[str] = frozenset()
    user_ids: frozenset[str] = frozenset()


def parse_query(
    *,
    start: str | None,
    end: str | None,
    group_by: str | None,
    format: str | None,  # noqa: A002
    default_format: str = "json",
) -> Query:
    """Checks a report's parameters, or raises a 400. An empty value counts as absent."""
    first, last = _period(
        _moment("from", start) if start else None, _moment("to", end) if end else None
    )
    chosen = check_format(format or default_format, FORMATS)
    groups = _groups(group_by or "org,team")
    if "project" in groups and "team" not in groups:  # a project's name is unique only in its team
        return Query(first, last, (*groups, "team"), chosen, team_added=True)
    return Query(first, last, groups, chosen)


def check_format(chosen: str, formats: Sequence[str]) -> str:
    if chosen not in formats:
        raise invalid("format", f"format is one of {', '.join(formats)}, not {quoted(chosen)}.")
    return chosen


def restriction(visible: Visibility | None, team: str = "team") -> tuple[str, list[list[str]]]:
    """The SQL condition for `visible`, and its arguments from `$3` on. `team` is that column."""
    if visible is None:
        return "TRUE", []
    # Keys without an owner are recorded under "", which is nobody's id.
    allowed = [visible.orgs, visible.teams, visible.user_ids - {""}]
    return f"(org = ANY($3) OR {team} = ANY($4) OR user_id = ANY($5))", list(map(sorted, allowed))


def _period(start: datetime | None, end: datetime | None) -> tuple[datetime, datetime]:
    now = datetime.now(UTC)
    if end is None:
        # 32 days after the first of a month is always in the next one.
        end = _month_of(_month_of(max(start or now, now)) + timedelta(days=32))
    if start is None:
        start = _month_of(end - timedelta(microseconds=1))
    if end <= start:
        raise invalid("to", "'to' must be later than 'from'. The period stops just before 'to'.")
    return start, end


def _month_of(moment: datetime) -> datetime:
    return datetime(moment.year, moment.month, 1, tzinfo=UTC)


def _moment(param: str, text: str) -> datetime:
    try:
        if match := _MOMENT.fullmatch(text.upper()):
            day, clock, offset = match[1], match[2] or "00:00:00", match[3] or "Z"
            moment = datetime.fromisoformat(f"{day}T{clock}{offset.replace(' ', '+')}")
            return _within_calendar(moment.astimezone(UTC), param)
    except (ValueError, OverflowError):
        pass
    raise invalid(
        param,
        f"'{param}' must be a date such as 2026-10-01 or a time such as 2026-10-01T08:00:00Z,"
        f" not {quoted(text)}.",
    )


def _within_calendar(moment: datetime, param: str) -> datetime:
    """Refuses a moment so near the calendar's ends that the other bound cannot be derived."""
    if param == "from" and (moment.year, moment.month) == (9999, 12):
        raise ValueError
    if param == "to" and moment == datetime.min.replace(tzinfo=UTC):
        raise ValueError
    return moment


def _groups(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in GROUPS:
            raise invalid(
                "group_by", f"group_by takes any of {', '.join(GROUPS)}, not {quoted(name)}."
            )
    return names
