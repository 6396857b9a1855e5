"""`fairgate export`: a spend report straight from the store."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from fairgate.accounting.reports import Query
    from fairgate.config import schema
    from fairgate.store import Database

_DEFAULT_CONFIG = Path("gateway.hcl")
_DEFAULT_STATE_DIR = Path(".fairgate")


@click.command()
@click.option(
    "-c",
    "--config",
    type=click.Path(path_type=Path),
    help="The configuration file.  [default: ./gateway.hcl, if it exists]",
)
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    help="Read the SQLite store in this folder, with no configuration.  [default: ./.fairgate]",
)
@click.option(
    "--from", "start", metavar="DATE", help="A date or RFC 3339 time, UTC.  [default: this month]"
)
@click.option("--to", "end", metavar="DATE", help="The period stops just before this.")
@click.option(
    "--group-by",
    metavar="GROUPS",
    default="org,team",
    show_default=True,
    help="Any of org, team, project, key, model and pool, with commas between.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["json", "csv", "parsable2"]),
    default="csv",
    show_default=True,
)
def export(
    config: Path | None,
    state_dir: Path | None,
    start: str | None,
    end: str | None,
    group_by: str,
    form: str,
) -> None:
    """Print a spend report. The gateway may be running or stopped."""
    import asyncio

    from fairgate.accounting.reports import parse_query
    from fairgate.config.secrets import SecretError
    from fairgate.store import StoreError
    from fairgate.wire.errors import ApiError

    try:
        query = parse_query(start=start, end=end, group_by=group_by, format=form)
        output = asyncio.run(_report(query, *_settings(config, state_dir)))
    except ApiError as error:
        option = f"--{error.param}".replace("_", "-")
        raise click.BadParameter(error.message, param_hint=option) from None
    except (StoreError, SecretError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(output, nl=False)


def _settings(
    path: Path | None, state_dir: Path | None
) -> tuple[schema.Store, Path, schema.FairShare]:
    from fairgate.config import schema

    if path and state_dir:
        raise click.UsageError("Give --config or --state-dir, not both.")
    if path is None and (state_dir or not _DEFAULT_CONFIG.exists()):
        return schema.Store(), state_dir or _DEFAULT_STATE_DIR, schema.FairShare()

    from fairgate.cli.configuration import load_or_exit

    config = load_or_exit(path or _DEFAULT_CONFIG, check_secrets=False)
    return config.store, config.state_dir, config.fairshare


def _require_existing(store: schema.Store, state_dir: Path) -> None:
    """An empty report from a store made just now would look like a month without use."""
    from fairgate.store import sqlite_path

    if store.kind == "memory":
        raise click.ClickException(
            'a store of kind "memory" exists only inside its gateway; ask it for GET /admin/spend'
        )
    if store.kind == "sqlite":
        path = sqlite_path(state_dir)
        try:
            path.stat()
        except OSError as error:
            raise click.ClickException(
                f"there is no store to read at {path} ({error.strerror});"
                " name the gateway's configuration with -c, or its folder with --state-dir"
            ) from None


async def _report(
    query: Query, store: schema.Store, state_dir: Path, fairshare: schema.FairShare
) -> bytes:
    from fairgate.accounting.reports import render, spend
    from fairgate.store import open_database

    _require_existing(store, state_dir)
    db = await open_database(store, state_dir)
    try:
        await _replay(db, state_dir / "journal", store.batch_size, fairshare.half_life)
        return render(await spend(db, query), query.format)
    finally:
        await db.close()


async def _replay(db: Database, folder: Path, batch_size: int, half_life: float) -> None:
    from fairgate.accounting.batches import BatchWriter
    from fairgate.accounting.disk import Disk
    from fairgate.accounting.replay import Replayer
    from fairgate.store import StoreError

    disk = Disk()
    replayer = Replayer(BatchWriter(db, batch_size=batch_size, half_life=half_life), disk, folder)
    try:
        problem = None if await replayer.orphans() else "a journal could not be read"
        await replayer.copy_live()
    except (OSError, StoreError) as error:
        # Someone who may only read the store still gets what it holds.
        problem = str(error)
    finally:
        disk.close()
    if problem:
        click.echo(f"Warning: records still in {folder} may be missing: {problem}", err=True)
