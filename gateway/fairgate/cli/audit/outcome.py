"""Runs a verification, shows its progress, and says how it came out."""

import asyncio
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterator
from datetime import UTC, datetime
from time import monotonic

import click
import msgspec

from fairgate.audit.verify.verdict import Progress, Report, Tampered, Unchecked, span
from fairgate.cli.output import Output, plain
from fairgate.config.diagnostics import ConfigError
from fairgate.config.secrets import SecretError
from fairgate.objects import BucketError
from fairgate.store import StoreError

EXITS = {"intact": 0, "tampered": 1, "unchecked": 3}


def conclude(check: Callable[[Progress], Coroutine[None, None, Report]], out: Output) -> int:
    """The exit status. Python and click would both exit with 1 on failures that prove nothing."""
    meter, report, error = _Meter(), Report(), None
    try:
        report = asyncio.run(check(meter.show))
    except Tampered as failure:
        report.problems.append(failure.problem)
    except (Unchecked, BucketError, StoreError, SecretError, ConfigError) as failure:
        error = str(failure)
    except KeyboardInterrupt:
        error = "It was interrupted."
    except Exception as failure:
        traceback.print_exc()
        error = f"An unexpected {type(failure).__name__} ended the check."
    meter.clear()
    verdict = "unchecked" if error is not None else "intact" if report.ok else "tampered"
    if out.as_json:
        out.done({"verdict": verdict, "error": error} | msgspec.to_builtins(report), "")
    else:
        for line in _lines(report) if error is None else [f"COULD NOT CHECK: {error}"]:
            click.echo(plain(line))
    return EXITS[verdict]


def _lines(report: Report) -> Iterator[str]:
    if report.problems:
        problem = report.problems[0]
        yield f"TAMPERED at entry {problem.seq} ({problem.reason}): {problem.message}"
        return
    yield from (f"Note: {note}" for note in report.notes)
    if report.signed and report.signed_at:
        age = _roughly((datetime.now(UTC) - report.signed_at).total_seconds())
        when = f"{report.signed_at:%Y-%m-%d %H:%M:%S} UTC, {age} ago"
        yield f"Note: The newest checkpoint is from {when}. Nothing later is proven."
    else:
        yield "Note: No signature was checked, so whoever can write to the log could forge it."
    parts = [span(report.first, report.last) if report.entries else "no entries"]
    if report.signed:
        parts.append(f"signed up to entry {report.last - report.unsigned}")
    if report.anchored:
        parts.append(f"anchored up to entry {report.anchor_seq}")
    yield f"INTACT: {', '.join(parts)}."


def _roughly(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("seconds", 1))
    count = int(max(seconds, 0) // size)
    return f"{count} {unit[:-1] if count == 1 else unit}"


class _Meter:
    """On standard error. A terminal has one line rewritten, and a file gets one now and then."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._pause = 0.2 if self._is_terminal else 2.0
        self._due = monotonic() + self._pause

    def show(self, done: int, total: int | None) -> None:
        if monotonic() >= self._due:
            self._due = monotonic() + self._pause
            text = f"Checked up to entry {done:,}" + (f" of {total:,}" if total else "")
            click.echo(
                f"\r{text}" if self._is_terminal else text, nl=not self._is_terminal, err=True
            )

    def clear(self) -> None:
        if self._is_terminal:
            click.echo("\r\x1b[K", nl=False, err=True)
