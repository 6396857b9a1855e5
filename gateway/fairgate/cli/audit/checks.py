"""Opens what `fairgate audit verify` was pointed at. Nothing is written."""

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from fairgate.audit.checkpoints import MAX_BYTES, Checkpoint, decode_checkpoint
from fairgate.audit.verify.database import first_difference, verify_database
from fairgate.audit.verify.export import verify_export
from fairgate.audit.verify.objects import newest_checkpoint
from fairgate.audit.verify.verdict import Progress, Report, Tampered, Unchecked
from fairgate.config.schema import Config, SecretRef, Store
from fairgate.config.schema.exports import Export
from fairgate.config.secrets import read_secret
from fairgate.config.text import Unreadable, decode_text, read_bounded
from fairgate.objects import BucketError, open_bucket, open_location
from fairgate.store import StoreError
from fairgate.store.opening import open_existing

# A checkpoint shows that two histories differ. Only the segments show from where.
_MAY_PART_EARLIER = ("anchor_mismatch", "log_cut_short")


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
    config = None
    if path is not None:
        from fairgate.config.load import load_config

        config = load_config(path, check_secrets=False).config
    if config and config.audit.signing_key_file and not keys:
        raise Unchecked("This log is signed. Give its public key with --public-key.")
    async with AsyncExitStack() as stack:
        anchor = bucket = None
        if choice and choice.startswith("file:"):
            anchor = _kept_anchor(Path(choice.removeprefix("file:")))
        elif export := _anchor_export(config, choice):
            bucket = await stack.enter_async_context(open_bucket(export))
            if (anchor := await newest_checkpoint(bucket)) is None:
                raise Unchecked(f'The export "{export.name}" holds no checkpoint.')
        folder = state_dir or (config.state_dir if config else Path())
        db = await open_existing(config.store if config else Store(), folder)
        stack.push_async_callback(db.close)
        report = await verify_database(db, keys, anchor, progress, kept=bucket is None)
        if bucket and report.problems and report.problems[0].reason in _MAY_PART_EARLIER:
            with suppress(Tampered, Unchecked, BucketError, StoreError):  # the verdict stands
                if earlier := await first_difference(db, bucket, report.first, report.last):
                    report.problems = [earlier]
        return report


def _anchor_export(config: Config | None, choice: str | None) -> Export | None:
    exports = [each for each in config.export if each.name == config.audit.anchor] if config else []
    if choice == "export" and not exports:
        raise Unchecked("The configuration has no anchor in its audit block.")
    return exports[0] if exports and choice != "none" else None


def _kept_anchor(path: Path) -> Checkpoint:
    try:
        return decode_checkpoint(decode_text(read_bounded(path, 4 * MAX_BYTES)))
    except Unreadable as error:
        raise Unchecked(f"Cannot read {path}: {error}.") from None
    except ValueError as error:
        raise Unchecked(f"{path} is not a checkpoint: {error}.") from None


def _secret(ref: SecretRef | None, variable: str) -> str | None:
    return read_secret(ref) if ref else os.environ.get(variable) or None
