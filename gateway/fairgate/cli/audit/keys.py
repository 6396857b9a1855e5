"""`fairgate audit keygen` and `pubkey`."""

import os
from pathlib import Path

import click

from fairgate.cli.configuration import DEFAULT_CONFIG, load_or_exit
from fairgate.cli.failures import explained
from fairgate.cli.options import SECRET_REF
from fairgate.config.schema import SecretRef


@click.command()
@click.option("-o", "--output", type=Path, required=True, metavar="FILE", help="A new file.")
def keygen(output: Path) -> None:
    """Make a signing key, and print its public key."""
    from fairgate.config.secrets import SecretError, ensure_secret_file
    from fairgate.config.signing_keys import SigningKey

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
    from fairgate.config.secrets import SecretError
    from fairgate.config.signing_keys import read_signing_key

    if key and config:
        raise click.UsageError("Give a key file or --config, not both.")
    config = config or DEFAULT_CONFIG
    key = key or load_or_exit(config, check_secrets=False).audit.signing_key_file
    if key is None:
        raise click.ClickException(f"{config} has no signing_key_file in an audit block.")
    with explained(SecretError):
        click.echo(read_signing_key(key).public)
