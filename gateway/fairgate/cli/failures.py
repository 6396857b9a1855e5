"""How a command fails: one line on standard error, and a status that scripts can test."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import click

from fairgate.cli.output import plain


class Exit(IntEnum):
    """The exit statuses."""

    OTHER = 1
    USAGE = 2  # as in click
    UNAVAILABLE = 3
    UNAUTHENTICATED = 4
    FORBIDDEN = 5
    NOT_FOUND = 6
    CONFLICT = 7


_EXITS = {
    400: Exit.USAGE,
    401: Exit.UNAUTHENTICATED,
    403: Exit.FORBIDDEN,
    404: Exit.NOT_FOUND,
    409: Exit.CONFLICT,
    413: Exit.USAGE,
    429: Exit.UNAVAILABLE,
}


class Failure(click.ClickException):
    """Ends a command with a message and a status."""

    def __init__(self, message: str, status: Exit = Exit.OTHER) -> None:
        super().__init__(plain(message))
        self.exit_code = status  # type: ignore[misc]


@contextmanager
def explained(*kinds: type[Exception]) -> Iterator[None]:
    """Ends the command without a traceback on these errors, whose messages are for people."""
    try:
        yield
    except kinds as error:
        raise click.ClickException(str(error)) from None


def refusal(status: int, message: str, field: str | None = None) -> Failure:
    """The API's refusal, in the words of the command line."""
    message = message.replace("GET /admin/whoami", "`fairgate whoami`")
    if field:
        message = f"{_as_typed(field)}: {message}"
    otherwise = Exit.UNAVAILABLE if status >= 500 else Exit.OTHER
    return Failure(f"{message} (HTTP {status})", _EXITS.get(status, otherwise))


def _as_typed(field: str) -> str:
    """The option or argument that sets an API field, matched by its Python name or its flag."""
    context, flag = click.get_current_context(silent=True), f"--{field.replace('_', '-')}"
    for parameter in context.command.params if context else ():
        if parameter.name == field or flag in parameter.opts:
            is_option = isinstance(parameter, click.Option)
            return parameter.opts[-1] if is_option else parameter.human_readable_name
    return field
