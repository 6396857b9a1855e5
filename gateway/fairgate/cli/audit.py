"""`fairgate audit`: lists and verifies the log, and makes its signing key.

Commands import what they need when they run.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fairgate.cli.admin.client import Call
from fairgate.cli.admin.commands import Custom, build_command
from fairgate.cli.configuration import DEFAULT_CONFIG, load_or_exit
from fairgate.cli.failures import explained
from fairgate.cli.options import BASE_URL, SECRET_REF
from fairgate.cli.output import Columns, Output, Record, json_option
from fairgate.infra.config.schema import SecretRef
from fairgate.wire.admin.reports import LIST_AUDIT

if TYPE_CHECKING:
    from fairgate.records.audit.verify.verdict import Progress, Report


PAGE = 200

_COLUMNS: Columns = {
    "seq": "seq",
    "time": lambda entry: f"{str(entry.get('time'))[:19]}Z",
    "actor": lambda entry: entry.get("actor_name") or entry.get("actor"),
    "action": lambda entry: entry.get("change") or entry.get("action"),
    "target": "target",
    "status": lambda entry: entry.get("status") or None,
    "org": "org",
    "address": "address",
}


@click.command()
@click.option("-o", "--output", type=Path, required=True, metavar="FILE", help="A new file.")
def keygen(output: Path) -> None:
    """Make a signing key, and print its public key."""
    from fairgate.infra.config.secrets import SecretError, ensure_secret_file
    from fairgate.infra.config.signing_keys import SigningKey

    key = SigningKey(os.urandom(32))
    with explained(SecretError):
        if not ensure_secret_file(output.absolute(), key.pem):
            raise click.ClickException(f"{output} exists, and a key is never overwritten.")
    click.echo(f"Wrote {output}. Give this public key to whoever will verify the log:", err=True)
    click.echo(key.public)


@click.command()
@click.argument("key", type=SECRET_REF, required=False, metavar="[FILE]")
@click.option(
    "-c",
    "--config",
    type=Path,
    metavar="FILE",
    help="Take the key that this configuration names.  [default: ./gateway.hcl]",
)
def pubkey(key: SecretRef | None, config: Path | None) -> None:
    """Print the public key of a signing key."""
    from fairgate.infra.config.secrets import SecretError
    from fairgate.infra.config.signing_keys import read_signing_key

    if key and config:
        raise click.UsageError("Give a key file or --config, not both.")
    config = config or DEFAULT_CONFIG
    key = key or load_or_exit(config, check_secrets=False).audit.signing_key_file
    if key is None:
        raise click.ClickException(f"{config} has no signing_key_file in an audit block.")
    with explained(SecretError):
        click.echo(read_signing_key(key).public)


@click.option(
    "--from",
    "start",
    type=click.IntRange(1),
    metavar="SEQ",
    help="Start at this entry.  [default: the newest ones]",
)
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True)
def _list_entries(call: Call, out: Output, start: int | None, limit: int) -> None:
    admin = call.admin
    order, step = ("desc", -1) if start is None else ("asc", 1)
    entries: list[Record] = []
    while size := min(PAGE, limit - len(entries)):
        query = call.fields | {"from": start, "order": order, "limit": size}
        page = admin.decode(admin.download(call.path, **query), list[Record])
        entries += page[:size]
        if len(page) < size:
            break
        start = admin.field(page[-1], "seq", int) + step
    out.listing("entries", entries[::step], _COLUMNS)


list_entries = build_command(LIST_AUDIT, LIST_AUDIT.commands[0], Custom(_list_entries))


def _public_key(given: str) -> str:
    from fairgate.infra.config.signing_keys import parse_public_key
    from fairgate.infra.config.text import Unreadable, decode_text, read_bounded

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
    from fairgate.cli import audit_verify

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
            return await audit_verify.check_database(config, state_dir, keys, anchor, progress)
        return await audit_verify.check_export(export, keys, start or 0, progress, **access)

    raise SystemExit(audit_verify.conclude(check, out))


@click.group(commands=[list_entries, verify, keygen, pubkey])
def audit() -> None:
    """Read and verify the audit log, and make its signing key."""
