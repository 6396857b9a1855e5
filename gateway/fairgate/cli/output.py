"""Prints answers as tables or JSON. Text that others wrote never steers the terminal."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click
import msgspec

Record = dict[str, Any]
# A heading, and the field below it or a function of the record.
Columns = Mapping[str, str | Callable[[Record], object]]

_NO_WRAPPING = 1_000_000  # an id that is cut or folded can be neither copied nor found by grep


class Number:
    """A fraction as the gateway wrote it. A float would lose digits of an amount."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Output:
    """Prints an answer for a person, or as JSON for a program."""

    as_json: bool

    def listing(self, name: str, records: Sequence[Record], columns: Columns | None) -> None:
        self.table({name: records}, records, columns, empty=f"No {name}.")

    def record(self, record: Record, columns: Columns | None) -> None:
        """Prints one row, or without `columns` a line for each field."""
        if columns:
            self.table(record, [record], columns)
        else:
            lines = [{"field": name, "value": _cell(value)} for name, value in record.items()]
            self.table(record, lines)

    def table(
        self,
        answer: Record,
        records: Sequence[Record],
        columns: Columns | None = None,
        empty: str = "",
    ) -> None:
        """Prints `records`, or as JSON the whole `answer`. By default each field is a column."""
        if self.as_json:
            print_json(answer)
        elif records:
            click.echo(_table(records, columns or {name: name for name in records[0]}))
        elif empty:
            self.note(empty)

    def done(self, answer: Record, sentence: str) -> None:
        if self.as_json:
            print_json(answer)
        else:
            click.echo(plain(sentence))

    def secret(self, answer: Record, field: str, sentence: str) -> None:
        """Prints the secret alone on standard output, so that `$(…)` captures it."""
        self.note(f"{sentence} The secret is shown only this once.")
        self.done(answer, answer[field])

    def note(self, sentence: str) -> None:
        if not self.as_json:
            click.echo(plain(sentence), err=True)


json_option = click.option(
    "--json",
    "out",
    is_flag=True,
    callback=lambda _context, _parameter, given: Output(given),
    help="Print the answer as JSON.",
)


def fields(names: str) -> dict[str, str]:
    """Returns columns that are headed by their fields' names."""
    return {name: name for name in names.split()}


def plain(text: str) -> str:
    """Spells out control and invisible characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_document(body: bytes) -> None:
    """Prints a document safely at a terminal. A file or a pipe gets every byte as it came."""
    if sys.stdout.isatty():
        click.echo("\n".join(map(plain, body.decode(errors="replace").splitlines())))
    else:
        click.echo(body, nl=False)


def minute(moment: str | None) -> str:
    """Shortens one of the API's times, which are in UTC, to the minute."""
    return f"{moment[:16]}Z" if moment else ""


def print_json(answer: object) -> None:
    encoded = msgspec.json.encode(answer, enc_hook=lambda number: msgspec.Raw(number.text))
    # JSON itself lets some control characters stand, such as U+009B, which starts an escape.
    lines = (
        line if line.isprintable() else "".join(map(_escaped_in_json, line))
        for line in msgspec.json.format(encoded).decode().split("\n")
    )
    click.echo("\n".join(lines))


def _escaped_in_json(char: str) -> str:
    return char if char.isprintable() else json.dumps(char)[1:-1]


def _table(records: Sequence[Record], columns: Columns) -> str:
    """Lays out a table, without the columns that are empty throughout."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table, shown = Table(box=None, pad_edge=False), []
    for heading, source in columns.items():
        values = [each.get(source) if isinstance(source, str) else source(each) for each in records]
        if any(cells := list(map(_cell, values))):
            is_numeric = any(type(value) in (int, Number) for value in values)
            table.add_column(Text(heading.upper()), justify="right" if is_numeric else "left")
            shown.append(cells)
    for row in zip(*shown, strict=True):
        table.add_row(*(Text(cell or "-") for cell in row))
    console = Console(width=_NO_WRAPPING, height=1)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ",".join(map(_cell, value))
    if isinstance(value, dict):
        return " ".join(f"{plain(name)}={_cell(each)}" for name, each in value.items())
    return "" if value is None else plain(str(value))
