"""`fairgate audit verify`: its options."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fairgate.cli.configuration import DEFAULT_CONFIG
from fairgate.cli.options import BASE_URL, SECRET_REF
from fairgate.cli.output import Output, json_option

if TYPE_CHECKING:
    from fairgate.audit.verify.verdict import Progress, Report


def _public_key(given: str) -> str:
    from fairgate.config.signing_keys import parse_public_key
    from fairgate.config.text import Unreadable, decode_text, read_bounded

    if key := parse_public_key(given):
        return key
    try:
        text = decode_text(read_bounded(Path(given), 4096))
    except (Unreadable, UnicodeDecodeError):
        text = ""
    if key := parse_public_key(text):
        return key
    what = "that file holds no" if os.path.lexists(given) else "that is neither a file nor an"
    raise click.BadParameter(f"{what} Ed25519 public key; `fairgate audit pubkey` prints one")


@click.command()
@click.option(
    "--public-key",
    "keys",
    type=_public_key,
    multiple=True,
    metavar="KEY",
    help="A key, or a file with one, that the operator cannot change. Can be repeated.",
)
@click.option("--export", metavar="s3://BUCKET/PREFIX|DIR", help="Check this, and no database.")
@click.option(
    "--from",
    "start",
    type=click.IntRange(1),
    metavar="SEQ",
    help="The checkpoint at which the export starts, if not at the first entry.",
)
@click.option("--endpoint", type=BASE_URL, envvar="AWS_ENDPOINT_URL", help="Of S3, unless AWS's.")
@click.option("--region", envvar="AWS_REGION", help="[default: us-east-1]")
@click.option("--access-key-file", type=SECRET_REF, help="[default: $AWS_ACCESS_KEY_ID]")
@click.option("--secret-key-file", type=SECRET_REF, help="[default: $AWS_SECRET_ACCESS_KEY]")
@click.option(
    "--session-token-file",
    type=SECRET_REF,
    help="Of temporary keys.  [default: $AWS_SESSION_TOKEN]",
)
@click.option("--ca-file", type=Path, metavar="FILE", help="The authorities to trust for S3.")
@click.option(
    "-c",
    "--config",
    type=Path,
    metavar="FILE",
    help="Check this configuration's database.  [default: ./gateway.hcl]",
)
@click.option(
    "--state-dir",
    type=Path,
    metavar="DIR",
    help="Where its SQLite file is, for a gateway that was started with this option.",
)
@click.option(
    "--anchor",
    metavar="export|file:PATH|none",
    help="What the database must agree with.  [default: export, if one is configured]",
)
@json_option
def verify(
    out: Output,
    keys: tuple[str, ...],
    export: str | None,
    start: int | None,
    config: Path | None,
    state_dir: Path | None,
    anchor: str | None,
    **access: Any,
) -> None:
    """Check the log in an export, or the log in the database against its anchor.

    Exits with 0 if it is intact, 1 if it was tampered with, 2 on a wrong command line, and 3 if it
    could not be checked.
    """
    from fairgate.cli.audit import checks, outcome

    if export is not None and (config or state_dir or anchor):
        raise click.UsageError("--export takes no --config, --state-dir or --anchor.")
    if export is None and start:
        raise click.UsageError("--from is for --export.")
    if anchor not in (None, "export", "none") and not str(anchor).startswith("file:"):
        raise click.UsageError("--anchor is export, file:PATH or none.")
    if export is not None and not keys:
        raise click.UsageError("--export needs --public-key.")
    if config is None and state_dir is None and export is None:
        config = DEFAULT_CONFIG

    async def check(progress: "Progress") -> "Report":
        if export is None:
            return await checks.check_database(config, state_dir, keys, anchor, progress)
        return await checks.check_export(export, keys, start or 0, progress, **access)

    raise SystemExit(outcome.conclude(check, out))
