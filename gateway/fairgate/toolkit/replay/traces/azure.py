"""Azure's form: a table with the columns TIMESTAMP, ContextTokens and GeneratedTokens."""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from fairgate.infra.config.diagnostics import quote
from fairgate.toolkit.replay.traces.fields import Row, field_of, parse_time, parse_tokens
from fairgate.toolkit.replay.traces.lines import Line, Malformed

COLUMNS = {"time": "TIMESTAMP", "prompt": "ContextTokens", "output": "GeneratedTokens"}
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20


def rows(lines: Iterator[Line]) -> Iterator[Row]:
    """The table's requests, in the order of the file. Raises Malformed."""
    header, delimiter = _find_header(lines)
    table = _Table(header, delimiter)
    for line, cells in _records(lines, delimiter):
        # Files that were joined repeat the header.
        if any(cells) and cells != table.names:
            yield table.row(line, cells)


class _Table:
    def __init__(self, header: Line, delimiter: str) -> None:
        self.names = _cells(header, delimiter)
        fields = [field_of(name) for name in self.names]
        for field, name in COLUMNS.items():
            if fields.count(field) > 1:
                raise Malformed(header.number, f"more than one column could be {name}")
        # Where commas divide the cells, they are not decimal marks.
        count = partial(parse_tokens, decimal_marks="." if delimiter == "," else ".,")
        self._readers: list[tuple[int, Callable[[str], int]]] = [
            (fields.index("time"), parse_time),
            (fields.index("prompt"), partial(count, least=1)),
            (fields.index("output"), partial(count, least=0)),
        ]

    def row(self, line: int, cells: list[str]) -> Row:
        if any(cells[len(self.names) :]):
            raise Malformed(line, f"{len(cells)} cells, but the header has {len(self.names)}")
        time, prompt, output = (self._value(line, cells, *each) for each in self._readers)
        return Row(time, prompt, output)

    def _value(self, line: int, cells: list[str], index: int, read: Callable[[str], int]) -> int:
        if index >= len(cells) or not cells[index]:
            raise Malformed(line, f"{quote(self.names[index])} has no value")
        try:
            return read(cells[index])
        except ValueError as error:
            raise Malformed(line, f"in {quote(self.names[index])}, {error}") from None


def _find_header(lines: Iterator[Line]) -> tuple[Line, str]:
    """Finds the header and its delimiter, and consumes the lines up to it, such as a title."""
    nearest = (len(COLUMNS), 0, "")
    for line in islice(lines, _MAX_TITLE_LINES):
        for delimiter in _DELIMITERS:
            found = {field_of(name) for name in _cells(line, delimiter)}
            missing = [name for field, name in COLUMNS.items() if field not in found]
            if not missing:
                return line, delimiter
            nearest = min(nearest, (len(missing), line.number, " or ".join(missing)))
    _, number, names = nearest
    if names:
        raise Malformed(number, f"the header has no {names} column")
    raise Malformed(
        None,
        f"not a trace: expected a CSV header with {', '.join(COLUMNS.values())}, "
        "or JSON lines with timestamp, input_length, output_length",
    )


def _cells(line: Line, delimiter: str) -> list[str]:
    return _trimmed(next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True), []))


def _records(lines: Iterator[Line], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row's first line number and its cells. A quoted cell may span lines."""
    numbers: list[int] = []

    def texts() -> Iterator[str]:
        for number, text in lines:
            numbers.append(number)
            yield text.rstrip(" ")

    try:
        # Strict, or a quote that is never closed would swallow the rows after it.
        for cells in csv.reader(texts(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield numbers[0], _trimmed(cells)
            numbers.clear()
    except csv.Error:
        raise Malformed(numbers[0], "a quoted cell is not closed where the cell ends") from None


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]
