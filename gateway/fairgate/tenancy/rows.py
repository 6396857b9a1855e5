"""What this package's queries share: times, ids, lists, filters, and refusals of bad input.

Each refusal names the field that is at fault.
"""

import secrets
import time
from collections.abc import Collection, Sequence
from datetime import UTC, datetime, timedelta

import msgspec

from fairgate.infra.config.values import NAME_PATTERN, NAME_RULE, parse_duration
from fairgate.infra.store import Database, Session, storable
from fairgate.infra.store.database import Row
from fairgate.tenancy.access import Reach
from fairgate.wire.errors import ApiError, invalid, quoted

Source = Database | Session

MAX_LABEL_LENGTH = 200
HOUR_MS = 3_600_000

_ZERO = ("", "0", "0s", "0m", "0h", "0h0m0s")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_ms(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(milliseconds=1)


def moment(ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=ms)


def moment_or_none(ms: int | None) -> datetime | None:
    return None if ms is None else moment(ms)


def ordered_id(kind: str) -> str:
    """Makes an id that starts with the time, so that ids sort in the order of creation."""
    return f"{kind}_{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"


def pack(items: Sequence[str]) -> str:
    return msgspec.json.encode(items).decode()


def unpack(text: str) -> tuple[str, ...]:
    return msgspec.json.decode(text, type=tuple[str, ...])


async def find_row(source: Source, sql: str, *texts: str) -> Row | None:
    """Looks up one row by a client's text, which may be one that no row can hold."""
    rows = await source.fetch(sql, *texts) if all(map(storable, texts)) else []
    return rows[0] if rows else None


async def rows_among(source: Source, select: str, column: str, texts: Collection[str]) -> list[Row]:
    """Returns the rows whose `column` is one of any number of texts."""
    wanted = list(filter(storable, set(texts)))
    return list(await source.fetch(f"{select} WHERE {column} = ANY($1)", wanted)) if wanted else []


class Where:
    """Conditions that must all hold, and their arguments."""

    def __init__(self) -> None:
        self.args: list[object] = []
        self._conditions: list[str] = []

    def __str__(self) -> str:
        return " AND ".join(f"({condition})" for condition in self._conditions) or "TRUE"

    def add(self, condition: str) -> None:
        self._conditions.append(condition)

    def mark(self, value: object) -> str:
        """Adds an argument, and returns its placeholder."""
        self.args.append(value)
        return f"${len(self.args)}"

    def among(self, column: str, values: Collection[str]) -> str:
        return f"{column} IN ({', '.join(map(self.mark, values))})" if values else "FALSE"

    def equal(self, column: str, value: str | None) -> None:
        """Requires the column to have this value, unless that is None."""
        if value is not None:
            self.add(f"{column} = {self.mark(value)}" if storable(value) else "FALSE")

    def within(self, reach: Reach | None, *, org: str, team: str = "", owner: str = "") -> None:
        """Keeps the rows within reach. The other arguments are the columns of a row's scope."""
        if reach is not None:
            choices = ((org, reach.orgs), (team, reach.teams), (owner, reach.user_ids))
            self.add(" OR ".join(self.among(column, names) for column, names in choices if column))

    async def page(
        self, source: Source, select: str, order: str, after: str | None, limit: int
    ) -> Sequence[Row]:
        if after:
            self.add(f"{order} > {self.mark(after)}")
        size = self.mark(limit)
        return await source.fetch(
            f"{select} WHERE {self} ORDER BY {order} LIMIT {size}", *self.args
        )


def check_name(param: str, text: str) -> None:
    if not NAME_PATTERN.fullmatch(text):
        raise invalid(param, f"'{param}' takes {NAME_RULE}, not {quoted(text)}.")


def check_label(param: str, text: str) -> None:
    if len(text) > MAX_LABEL_LENGTH or not text.isprintable():
        raise invalid(param, f"'{param}' must be at most {MAX_LABEL_LENGTH} printable characters.")


def duration_ms(param: str, text: str, *, max_hours: int) -> int:
    """Parses a duration. Zero is allowed, and an empty text stands for it."""
    if text in _ZERO:
        return 0
    try:
        ms = max(1, round(parse_duration(text) * 1000))
    except ValueError as error:
        raise invalid(param, f"'{param}' is {quoted(text)}: {error}.") from None
    if ms > max_hours * HOUR_MS:
        raise invalid(param, f"'{param}' must be at most {max_hours}h.")
    return ms


def duration_text(ms: int) -> str:
    units = (("h", HOUR_MS), ("m", 60_000), ("s", 1000), ("ms", 1))
    return next(f"{ms // size}{unit}" for unit, size in units if ms % size == 0)


def missing(kind: str, name: str, param: str | None = None) -> ApiError:
    """Says that something does not exist: a 400 if a field names it, a 404 if the path does."""
    if param:
        return invalid(param, f"'{param}' is wrong: there is no {kind} {quoted(name)}.")
    return ApiError(404, f"{kind}_not_found", f"There is no {kind} {quoted(name)}.")


def taken(kind: str, name: str) -> ApiError:
    message = f"The {kind} name {quoted(name)} is not available."
    return ApiError(409, "name_taken", message, param="name")


def disabled(kind: str, name: str, param: str | None = None) -> ApiError:
    return ApiError(409, f"{kind}_disabled", f"The {kind} {quoted(name)} is disabled.", param=param)


def too_many(message: str) -> ApiError:
    return ApiError(409, "too_many", message)
