"""Checks of what clients write, and the refusals that go with them. Each names its field."""

from fairgate.config.names import NAME_PATTERN, NAME_RULE
from fairgate.config.values import parse_duration
from fairgate.wire.errors import ApiError, invalid, quoted

MAX_LABEL_LENGTH = 200
HOUR_MS = 3_600_000

_ZERO = ("", "0", "0s", "0m", "0h", "0h0m0s")


def check_name(param: str, text: str) -> None:
    if not NAME_PATTERN.fullmatch(text):
        raise invalid(param, f"'{param}' takes {NAME_RULE}, not {quoted(text)}.")


def check_label(param: str, text: str) -> None:
    if len(text) > MAX_LABEL_LENGTH or not text.isprintable():
        raise invalid(param, f"'{param}' must be at most {MAX_LABEL_LENGTH} printable characters.")


def duration_ms(param: str, text: str, *, max_hours: int) -> int:
    """Zero is allowed, and an empty text stands for it."""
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
    """A 400 for what a field refers to, a 404 for what the path does."""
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
