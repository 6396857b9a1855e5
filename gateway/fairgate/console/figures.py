"""Amounts, times and names as pages write them."""

import math
from datetime import UTC, date, datetime
from decimal import Decimal

from fairgate.tenancy.key_records import Key

Number = Decimal | float | int

# As a heading, and inside a sentence.
MEASURES = {
    "gpu_hours": "GPU-hours",
    "usd": "US dollars",
    "tokens": "Tokens",
    "requests": "Requests",
}
UNITS = MEASURES | {"tokens": "tokens", "requests": "requests"}
KINDS = {"org": "Organisation", "team": "Team", "project": "Project", "key": "Key", "tag": "Tag"}
ROLES = {
    "member": "Member",
    "viewer": "Viewer",
    "team_admin": "Team admin",
    "org_admin": "Organisation admin",
    "proxy_viewer": "Gateway viewer",
    "proxy_admin": "Gateway admin",
}


def number(value: Number) -> str:
    """Three significant digits at least, so that a small cost never reads as zero."""
    size = abs(float(value))
    if not value or size >= 100 or value == int(value):
        return f"{value:,.0f}"
    decimals = min(12, 2 - math.floor(math.log10(size)))
    return f"{value:.{decimals}f}".rstrip("0").rstrip(".")


def short(value: Number) -> str:
    for size, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "k")):
        if value >= max(size, 10_000):
            return number(float(value) / size) + suffix
    return number(value)


def figure(value: Number, unit: str) -> str:
    """Without the unit's name, for a place where that is already said."""
    if unit == "usd":
        return f"${value:,.2f}" if not value or value >= 0.01 else f"${number(value)}"
    return number(value) if unit == "gpu_hours" else short(round(value))


def amount(value: Number, unit: str) -> str:
    return figure(value, unit) + ("" if unit == "usd" else f" {UNITS[unit]}")


def day(moment: date) -> str:
    year = "" if moment.year == datetime.now(UTC).year else f" {moment.year}"
    return f"{moment.day} {moment:%b}{year}"


def minute(moment: datetime) -> str:
    return f"{day(moment)}, {moment:%H:%M} UTC"


def key_title(key: Key) -> str:
    if not key.has_secret:
        return f"Access tokens of {key.owner}"
    return key.name or f"Unnamed key {key.prefix}…"


def percent(part: Number, whole: Number) -> str:
    """As a length in SVG."""
    return f"{min(100.0, max(0.0, 100 * float(part) / float(whole))) if whole else 0:.3f}%"
