"""What several admin commands take: names for a path, ids and times."""

from datetime import UTC, date, datetime, timedelta
from urllib.parse import quote

import click

from fairgate.cli.failures import Exit, Failure
from fairgate.infra.config.values import parse_duration


def path(*parts: str) -> str:
    """No part can lead to another route: disabling the project ".." would disable its team."""
    for part in parts:
        if part in ("", ".", ".."):
            raise Failure(f"'{part}' is not a name.", Exit.USAGE)
    return "".join(f"/{quote(part, safe='', errors='surrogateescape')}" for part in parts)


def not_a_secret(text: str) -> str:
    """Keeps a pasted secret out of URLs, and so out of logs."""
    if text.startswith(("fg-", "fga-")):
        raise click.BadParameter("that is a secret; give its id, which `list` shows")
    return text


def scope_name(context: click.Context, _parameter: click.Parameter, name: str) -> str:
    """The callback for the NAME after a KIND."""
    return not_a_secret(name) if context.params.get("kind") == "key" else name


def moment(text: str) -> str:
    """An RFC 3339 time from a date or a duration. The API judges any other text."""
    try:
        return f"{date.fromisoformat(text)}T00:00:00Z"
    except ValueError:
        if text[:4].isdigit() and text[4:5] == "-":
            return text
    return (datetime.now(UTC) + timedelta(seconds=parse_duration(text))).isoformat("T", "seconds")
