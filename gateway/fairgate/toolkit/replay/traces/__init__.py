"""Reads a trace: an Azure CSV or a Mooncake JSONL file, told apart by what is in it."""

from collections.abc import Iterator
from heapq import nsmallest
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path

from fairgate.toolkit.replay.traces import azure, mooncake
from fairgate.toolkit.replay.traces.fields import MICROSECONDS, Row
from fairgate.toolkit.replay.traces.lines import Line, Malformed, read_lines
from fairgate.toolkit.replay.workload import Request

MAX_REQUESTS = 1_000_000


class TraceError(Exception):
    """A trace cannot be used. The message names the file, the line if any, and the cause."""


def read_trace(path: Path, *, limit: int | None = None, speed: float = 1.0) -> list[Request]:
    """The earliest `limit` requests in order of time, which starts at the first of them."""
    try:
        rows = _earliest(_rows(read_lines(path)), limit)
    except Malformed as error:
        place = path if error.line is None else f"{path}:{error.line}"
        raise TraceError(f"{place}: {error}") from None
    origin, scale = rows[0].time, MICROSECONDS * speed
    return [Request((row.time - origin) / scale, *row[1:]) for row in rows]


def _rows(lines: Iterator[Line]) -> Iterator[Row]:
    if (first := next(lines, None)) is None:
        raise Malformed(None, "the file is empty")
    read = mooncake.rows if first.text.lstrip().startswith(("{", "[")) else azure.rows
    return read(chain([first], lines))


def _earliest(rows: Iterator[Row], limit: int | None) -> list[Row]:
    # Both sorts are stable, so requests of the same moment keep the order of the file.
    if limit is None:
        kept = sorted(islice(rows, MAX_REQUESTS + 1), key=attrgetter("time"))
    else:
        kept = nsmallest(limit, rows, key=attrgetter("time"))
    if not kept:
        raise Malformed(None, "it has a header but no requests")
    if len(kept) > MAX_REQUESTS:
        raise Malformed(None, f"more than {MAX_REQUESTS:,} requests; take fewer with --limit")
    return kept
