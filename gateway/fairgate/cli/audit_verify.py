"""The work of `fairgate audit verify`: opens the log, checks it and prints the verdict.

Nothing is written to the database or the export.
"""

import asyncio
import os
import sys
import traceback
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic

import click
import msgspec

from fairgate.cli.output import Output, plain
from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.schema import Config, SecretRef, Store
from fairgate.infra.config.schema.records import Export
from fairgate.infra.config.secrets import SecretError, read_secret
from fairgate.infra.config.text import Unreadable, decode_text, read_bounded
from fairgate.infra.objects import BucketError, open_bucket, open_location
from fairgate.infra.store import StoreError
from fairgate.infra.store.opening import open_existing
from fairgate.records.audit.formats import MAX_CHECKPOINT_BYTES, Checkpoint, decode_checkpoint
from fairgate.records.audit.verify.database import first_difference, verify_database
from fairgate.records.audit.verify.export import verify_export
from fairgate.records.audit.verify.objects import newest_checkpoint
from fairgate.records.audit.verify.verdict import Progress, Report, Tampered, Unchecked, span

# A checkpoint shows that two histories differ. Only the segments show from where.
_MAY_DIFFER_EARLIER = ("anchor_mismatch", "log_cut_short")

EXITS = {"intact": 0, "tampered": 1, "unchecked": 3}


async def check_export(
    location: str,
    keys: Sequence[str],
    start: int,
    progress: Progress,
    *,
    endpoint: str | None,
    region: str | None,
    access_key_file: SecretRef | None,
    secret_key_file: SecretRef | None,
    session_token_file: SecretRef | None,
    ca_file: Path | None,
) -> Report:
    """Verifies the export at `location`, with S3 keys from files or else the environment."""
    # A token in the environment belongs to the keys there, and would spoil others.
    is_foreign = access_key_file and not session_token_file
    async with open_location(
        location,
        endpoint=endpoint,
        region=region,
        access_key=_secret(access_key_file, "AWS_ACCESS_KEY_ID"),
        secret_key=_secret(secret_key_file, "AWS_SECRET_ACCESS_KEY"),
        session_token=None if is_foreign else _secret(session_token_file, "AWS_SESSION_TOKEN"),
        ca_file=ca_file,
    ) as bucket:
        return await verify_export(bucket, keys, start, progress)


async def check_database(
    path: Path | None,
    state_dir: Path | None,
    keys: Sequence[str],
    choice: str | None,
    progress: Progress,
) -> Report:
    """Verifies a configuration's database, against the anchor that `choice` names."""
    config = None
    if path is not None:
        from fairgate.infra.config.load import load_config

        config = load_config(path, check_secrets=False).config
    if config and config.audit.signing_key_file and not keys:
        raise Unchecked("This log is signed. Give its public key with --public-key.")
    async with AsyncExitStack() as stack:
        anchor = bucket = None
        if choice and choice.startswith("file:"):
            anchor = _anchor_from_file(Path(choice.removeprefix("file:")))
        elif export := _anchor_export(config, choice):
            bucket = await stack.enter_async_context(open_bucket(export))
            if (anchor := await newest_checkpoint(bucket)) is None:
                raise Unchecked(f'The export "{export.name}" holds no checkpoint.')
        folder = state_dir or (config.state_dir if config else Path())
        db = await open_existing(config.store if config else Store(), folder)
        stack.push_async_callback(db.close)
        report = await verify_database(db, keys, anchor, progress, kept=bucket is None)
        if bucket and report.problems and report.problems[0].reason in _MAY_DIFFER_EARLIER:
            with suppress(Tampered, Unchecked, BucketError, StoreError):  # the verdict stands
                if earlier := await first_difference(db, bucket, report.first, report.last):
                    report.problems = [earlier]
        return report


def _anchor_export(config: Config | None, choice: str | None) -> Export | None:
    exports = [each for each in config.export if each.name == config.audit.anchor] if config else []
    if choice == "export" and not exports:
        raise Unchecked("The configuration has no anchor in its audit block.")
    return exports[0] if exports and choice != "none" else None


def _anchor_from_file(path: Path) -> Checkpoint:
    try:
        return decode_checkpoint(decode_text(read_bounded(path, 4 * MAX_CHECKPOINT_BYTES)))
    except Unreadable as error:
        raise Unchecked(f"Cannot read {path}: {error}.") from None
    except ValueError as error:
        raise Unchecked(f"{path} is not a checkpoint: {error}.") from None


def _secret(ref: SecretRef | None, variable: str) -> str | None:
    return read_secret(ref) if ref else os.environ.get(variable) or None


def conclude(check: Callable[[Progress], Coroutine[None, None, Report]], out: Output) -> int:
    """Runs a check, prints its verdict and returns the exit status.

    Every failure is caught, since Python and click would exit with 1, which means "tampered".
    """
    progress, report, error = _ProgressLine(), Report(), None
    try:
        report = asyncio.run(check(progress.show))
    except Tampered as failure:
        report.problems.append(failure.problem)
    except (Unchecked, BucketError, StoreError, SecretError, ConfigError) as failure:
        error = str(failure)
    except KeyboardInterrupt:
        error = "It was interrupted."
    except Exception as failure:
        traceback.print_exc()
        error = f"An unexpected {type(failure).__name__} ended the check."
    progress.clear()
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
        age = _rough_duration((datetime.now(UTC) - report.signed_at).total_seconds())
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


def _rough_duration(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, size = next((each for each in units if seconds >= 2 * each[1]), ("seconds", 1))
    count = int(max(seconds, 0) // size)
    return f"{count} {unit[:-1] if count == 1 else unit}"


class _ProgressLine:
    """Shows progress on standard error: one line on a terminal, or a line now and then."""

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
