"""A report as JSON, CSV or parsable2. All three have the same columns and the same digits."""

import re
from collections.abc import Callable
from urllib.parse import quote

import msgspec

from fairgate.accounting.pricing import PARTS_PER_UNIT
from fairgate.accounting.reports.totals import Line, Report

CONTENT_TYPES = {
    "json": "application/json",
    "csv": "text/csv; charset=utf-8",
    "parsable2": "text/plain; charset=utf-8",
}

_TOTALS = Line.__struct_fields__[1:]
# Spreadsheets skip blanks before a formula, and some accept the full-width signs too.
_FORMULA = re.compile(r"[\s\x00-\x1f\u200b\ufeff]*[-=+@\t\r\uff0d\uff1d\uff0b\uff20]")
_CSV_SPECIAL = re.compile(r'[,;"\x00-\x1f\x85\u2028\u2029]')
_PARSABLE_SPECIAL = re.compile(r'[|%"\x00-\x1f\x7f\x85\u2028\u2029]')


def render(report: Report, format: str) -> bytes:  # noqa: A002
    if format == "json":
        return _json(report)
    delimiter, escape = {"csv": (",", _csv_cell), "parsable2": ("|", _parsable_cell)}[format]
    return _table(report, delimiter, escape)


def _json(report: Report) -> bytes:
    query = report.query
    rows = [
        dict(zip(query.group_by, line.group, strict=True))
        | dict(zip(_TOTALS, map(msgspec.Raw, _numbers(line)), strict=True))
        for line in report.rows
    ]
    return msgspec.json.encode({"rows": rows, "from": query.start, "to": query.end}) + b"\n"


def _table(report: Report, delimiter: str, escape: Callable[[str], str]) -> bytes:
    rows = [[*report.query.group_by, *_TOTALS]]
    rows += ([*(escape(_as_text(n)) for n in line.group), *_numbers(line)] for line in report.rows)
    return "".join(delimiter.join(row) + "\n" for row in rows).encode()


def _numbers(line: Line) -> list[str]:
    counts = (line.requests, line.prompt_tokens, line.completion_tokens, line.cached_tokens)
    return [*map(str, counts), _money(line.gpu_hours), _money(line.usd), str(line.estimated)]


def _money(parts: int) -> str:
    whole, fraction = divmod(parts, PARTS_PER_UNIT)
    return f"{whole}.{fraction:012}".rstrip("0").rstrip(".")


def _as_text(name: str) -> str:
    return "'" + name if _FORMULA.match(name) else name


def _csv_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _CSV_SPECIAL.search(text) else text


def _parsable_cell(text: str) -> str:
    # This format is read with `cut` and `awk`, which know nothing of quoting.
    return _PARSABLE_SPECIAL.sub(lambda match: quote(match[0]), text)
