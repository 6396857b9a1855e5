"""`fairgate migrate`: applies or lists the database's pending migrations."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fairgate.cli.records import Source, clear_errors, config_option, find_source

if TYPE_CHECKING:
    from fairgate.infra.store.migrate import SchemaState

PENDING, TOO_NEW = 3, 4


@click.command()
@config_option
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    help="Use the SQLite store in this folder, with no configuration.  [default: ./.fairgate]",
)
@click.option("--check", is_flag=True, help="Change nothing, and say what is pending.")
def migrate(config: Path | None, state_dir: Path | None, check: bool) -> None:
    """Bring the database's schema up to date, as the gateway does when it starts.

    It exits with 0 if this release can use the schema, 1 on a failure, 3 if --check finds
    migrations pending, and 4 if the database is too new for this release.
    """
    import asyncio

    from fairgate.infra.store import sqlite_path
    from fairgate.infra.store.migrate import TooNew

    source = find_source(config, state_dir)
    if source.store.kind == "memory":
        click.echo('A store of kind "memory" is made anew at each start.')
        return
    # In the wrong folder, making a database would look like having migrated the real one.
    if not (source.config or state_dir or sqlite_path(source.state_dir).exists()):
        raise click.ClickException("there is no ./gateway.hcl or ./.fairgate; give -c FILE")
    with clear_errors():
        try:
            version, known, pending = asyncio.run(_run(source, check=check))
        except TooNew as error:
            click.echo(f"Error: {error}", err=True)
            raise SystemExit(TOO_NEW) from None
    for name in pending:
        click.echo(f"{'Pending' if check else 'Applied'}: {name}")
    if check and pending:
        click.echo(f"The schema has version {version}, and this release needs {known}.")
        raise SystemExit(PENDING)
    if version > known:
        click.echo(f"The schema has version {version}, which is later than {known} but compatible.")
    else:
        click.echo(f"The schema is up to date, at version {known}.")


async def _run(source: Source, *, check: bool) -> "SchemaState":
    from fairgate.infra.store import migrate as schema
    from fairgate.infra.store.opening import connect, is_missing

    if check and is_missing(source.store, source.state_dir):
        return await schema.schema_state(None)
    db = await connect(source.store, source.state_dir)
    try:
        return await (schema.schema_state(db) if check else schema.migrate(db))
    finally:
        await db.close()
