"""A statement for people, or with every digit for programs. Each form adds up by itself."""

import textwrap
from collections.abc import Iterator, Sequence
from decimal import Decimal

import msgspec

from fairgate.accounting.pricing import PARTS_PER_UNIT, amount_text
from fairgate.accounting.reports import formats
from fairgate.accounting.statement.split import OrgLine, Statement, in_proportion

CONTENT_TYPES = formats.CONTENT_TYPES | {"table": "text/plain; charset=utf-8"}

_NUMBERS = ("share", "entitled", "own", "borrowed", "gpu_hours", "recorded")
# No organisation can have these names.
_IDLE, _TOTAL = "(idle)", "(total)"


def render_statement(statement: Statement) -> bytes:
    """In the query's format. "csv" and "parsable2" have no place for the notes."""
    form = statement.query.format
    if form == "json":
        return _json(statement)
    if form == "table":
        return "".join(line + "\n" for line in _table(statement)).encode()
    month = statement.query.month
    rows = [[month, line.org, *_numbers(line)] for line in statement.rows]
    rows.append([month, _IDLE, "0", "0", "0", "0", amount_text(statement.idle), "0"])
    return formats.delimited(["month", "org", *_NUMBERS], rows, form, names=2)


def _numbers(line: OrgLine) -> list[str]:
    amounts = (line.entitled, line.own, line.borrowed, line.own + line.borrowed, line.recorded)
    return [f"{line.share:f}", *map(amount_text, amounts)]


def _json(statement: Statement) -> bytes:
    query = statement.query
    totals = {"allocated": query.allocated, "recorded": statement.recorded, "idle": statement.idle}
    rows = [
        {"org": line.org, **dict(zip(_NUMBERS, map(msgspec.Raw, _numbers(line)), strict=True))}
        for line in statement.rows
    ]
    document = {
        "month": query.month,
        "pool": query.pool,
        **{name: msgspec.Raw(amount_text(amount)) for name, amount in totals.items()},
        "scaled": statement.recorded > query.allocated,
        "rows": rows,
        "notes": statement.notes,
    }
    return msgspec.json.encode(document) + b"\n"


def _table(statement: Statement) -> Iterator[str]:
    query = statement.query
    pools = f"pool {query.pool}" if query.pool else "all pools"
    yield f"{amount_text(query.allocated)} GPU-hours allocated in {query.month} (UTC), {pools}"
    yield ""
    rows = [["Organisation", "Share", "Entitled", "Own", "Borrowed", "GPU-hours"]]
    rows += _rounded_rows(statement)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
    for note in statement.notes:
        yield ""
        yield textwrap.fill(note, 100, break_long_words=False, break_on_hyphens=False)


def _rounded_rows(statement: Statement) -> Iterator[list[str]]:
    """The parts are rounded together, so that the printed ones still make up the allocation."""
    allocated, lines = statement.query.allocated, statement.rows
    places = max(2, len(amount_text(allocated).partition(".")[2]))
    step = PARTS_PER_UNIT // 10**places

    def cells(*steps: int) -> Sequence[str]:
        return [f"{count // 10**places}.{count % 10**places:0{places}}" for count in steps]

    exact = [part for line in lines for part in (line.own, line.borrowed)]
    idle, *used = in_proportion(allocated // step, [statement.idle, *exact])
    owns, borrowings = used[::2], used[1::2]
    entitlements = [line.entitled // step for line in lines]
    for line, entitled, own, borrowed in zip(lines, entitlements, owns, borrowings, strict=True):
        yield [line.org, _percent(line.share), *cells(entitled, own, borrowed, own + borrowed)]
    yield [_IDLE, "", "", "", "", *cells(idle)]
    shares = _percent(sum((line.share for line in lines), Decimal(0)))
    yield [_TOTAL, shares, *cells(sum(entitlements), sum(owns), sum(borrowings), sum(used) + idle)]


def _percent(share: Decimal) -> str:
    return f"{share:.2%}"
