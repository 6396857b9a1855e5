"""Makes a click command from an operation: its arguments, its options, and what it prints.

Options are named for the API's fields, so that a refusal can name the option at fault.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import Any

import click

from fairgate.cli.admin.client import Call, Client
from fairgate.cli.admin.connection import connected
from fairgate.cli.admin.tables import TABLES
from fairgate.cli.options import confirm, yes_option
from fairgate.cli.output import Output, json_option
from fairgate.infra.config.values import parse_duration
from fairgate.wire.admin.fields import Input, Kind
from fairgate.wire.admin.operation import Command, Operation

_METAVARS: dict[Kind, str] = {"integer": "N", "amount": "AMOUNT", "time": "WHEN"}
_HOW_TO_WRITE: dict[Kind, str] = {
    "list": "Can be repeated.",
    "time": "A date, an RFC 3339 time or, say, 720h.",
}


@dataclass(frozen=True)
class Custom:
    """Runs in place of the usual printing, given the `Call`, the `Output` and its own options.

    An option of its own replaces the derived one that has the same flag.
    """

    run: Callable[..., None]
    has_json: bool = True


def build_command(
    operation: Operation, declared: Command, custom: Custom | None = None
) -> click.Command:
    """Returns the command, with the connection's options after its own."""
    own = click.command()(custom.run).params if custom else []
    taken = {flag for option in own for flag in option.opts}
    derived = {
        name: parameter
        for name, parameter in _parameters(operation, declared).items()
        if taken.isdisjoint(parameter.opts)
    }

    def run(admin: Client, yes: bool = False, **options: Any) -> None:
        given = {name: options.pop(str(parameter.name)) for name, parameter in derived.items()}
        call = Call(admin, operation, given | dict(declared.fixed or {}))
        if declared.confirm:
            confirm(call.fill_in(declared.confirm), yes=yes)
        if custom:
            custom.run(call, **options)
        else:
            _send_and_print(declared, call, **options)

    callback = connected(run)
    if custom is None or custom.has_json:
        callback = json_option(callback)
    if declared.confirm:
        callback = yes_option(callback)
    return click.command(
        declared.name.rpartition(" ")[2],
        params=[*derived.values(), *own],
        help=declared.help,
        epilog=declared.epilog,
    )(callback)


def _send_and_print(declared: Command, call: Call, out: Output) -> None:
    columns = TABLES.get(call.operation)
    if declared.listing:
        out.listing(declared.listing, call.listing(declared.listing), columns)
    elif declared.secret:
        answer = call.new_secret(declared.secret)
        out.secret(answer, declared.secret, call.fill_in(declared.done, id=answer["id"]))
    elif declared.done:
        out.done(call.send(), call.fill_in(declared.done))
    else:
        out.record(call.send(), columns)


def _parameters(operation: Operation, declared: Command) -> dict[str, click.Parameter]:
    """Returns the arguments and then the options, by the name of their input."""
    inputs = {each.name: each for each in operation.inputs if not each.paging}
    parameters: dict[str, click.Parameter] = {}
    for name, _, shown in (each.partition("=") for each in declared.arguments.split()):
        parameters[name] = _argument(inputs.pop(name), shown or name.upper())
    if declared.fixed is None:
        for name, each in inputs.items():
            parameters[name] = _option(each, each.required or name in declared.required)
    return parameters


def _argument(described: Input, shown: str) -> click.Argument:
    return click.Argument(
        [shown.lower()],
        required=True,
        nargs=-1 if described.kind == "list" else 1,
        type=_type(described),
        metavar=shown if described.choices else None,
        callback=_refuse_secret if shown == "ID" or described.name == "name" else None,
    )


def _option(described: Input, required: bool) -> click.Option:
    flag = described.flag or f"--{described.name.replace('_', '-')}"
    metavar = described.metavar or _METAVARS.get(described.kind) or flag[2:].upper()
    is_switch = described.kind == "switch"
    # No option has a default: what is not given is not sent, and the API's default applies.
    settings: dict[str, Any] = {"default": None} if is_switch else {"type": _type(described)}
    return click.Option(
        [f"{flag}/--no-{flag[2:]}" if is_switch else flag, described.attribute],
        required=required,
        multiple=described.kind == "list",
        metavar=None if described.choices else metavar.replace("-", "_"),
        help=_help(described),
        **settings,
    )


def _help(described: Input) -> str:
    # A title that only repeats the option's name is left out.
    is_telling = described.title.lower() != described.name.replace("_", " ")
    words = [described.description or (f"{described.title}." if is_telling else "")]
    if described.past:
        words.append("A date, a time, or how long ago: 24h.")
    elif described.choices and described.default:
        words.append(f" [default: {described.default}]")
    else:
        words.append(_HOW_TO_WRITE.get(described.kind, ""))
    return " ".join(words).strip()


def _type(described: Input) -> Any:
    """An amount stays a text, so that it keeps every digit."""
    if described.kind == "time":
        return _time_ago if described.past else _time_ahead
    if described.choices:
        return click.Choice(described.choices)
    return int if described.kind == "integer" else str


def _refuse_secret(context: click.Context, parameter: click.Parameter, text: str) -> str:
    """Keeps a secret that was pasted for an id out of URLs, and so out of logs."""
    is_id = parameter.name == "id" or context.params.get("kind") == "key"
    if is_id and text.startswith(("fg-", "fga-")):
        raise click.BadParameter("that is a secret; give its id, which `list` shows")
    return text


def _time_ahead(text: str) -> str:
    """Makes an RFC 3339 time of a date or a duration. The API judges any other time."""
    try:
        return f"{date.fromisoformat(text)}T00:00:00Z"
    except ValueError:
        if re.match(r"\d{4}-", text):
            return text
    return (datetime.now(UTC) + timedelta(seconds=parse_duration(text))).isoformat("T", "seconds")


def _time_ago(text: str) -> str:
    if text[4:5] == "-":
        return _time_ahead(text)
    return (datetime.now(UTC) - timedelta(seconds=parse_duration(text))).isoformat()
