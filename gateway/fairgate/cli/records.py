"""Finds and opens the store for commands that read it directly, with or without a gateway."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import click

from fairgate.cli.configuration import DEFAULT_STATE_DIR, found_config, load_or_exit
from fairgate.infra.config import schema

if TYPE_CHECKING:
    from fairgate.infra.store import Database

T = TypeVar("T")

config_option = click.option(
    "-c",
    "--config",
    type=click.Path(path_type=Path),
    help="The configuration file.  [default: ./gateway.hcl, if it exists]",
)
state_dir_option = click.option(
    "--state-dir",
    type=click.Path(path_type=Path),
    help="Read the SQLite store in this folder, with no configuration.  [default: ./.fairgate]",
)


class Source(NamedTuple):
    """Where the store and the journals are. `config` is None if only a folder was given."""

    store: schema.Store
    state_dir: Path
    half_life: float
    config: schema.Config | None = None


@contextmanager
def clear_errors() -> Iterator[None]:
    """Turns the store's errors and bad parameters into click's."""
    from fairgate.infra.config.secrets import SecretError
    from fairgate.infra.store import StoreError
    from fairgate.wire.errors import ApiError

    try:
        yield
    except ApiError as error:
        option = f"--{error.param}".replace("_", "-")
        raise click.BadParameter(error.message, param_hint=option) from None
    except (StoreError, SecretError) as error:
        raise click.ClickException(str(error)) from None


def find_source(path: Path | None, state_dir: Path | None) -> Source:
    if path and state_dir:
        raise click.UsageError("Give --config or --state-dir, not both.")
    if state_dir or not (path := path or found_config()):
        return Source(schema.Store(), state_dir or DEFAULT_STATE_DIR, schema.FairShare().half_life)
    config = load_or_exit(path, check_secrets=False)
    return Source(config.store, config.state_dir, config.fairshare.half_life, config)


def read(source: Source, reader: Callable[[Database], Awaitable[T]]) -> T:
    """Runs `reader` once the store has what the local journals hold."""
    import asyncio

    from fairgate.infra.store import open_database

    async def run() -> T:
        db = await open_database(source.store, source.state_dir)
        try:
            await _replay(db, source)
            return await reader(db)
        finally:
            await db.close()

    _require_existing(source)
    return asyncio.run(run())


def _require_existing(source: Source) -> None:
    """Refuses a missing store, whose empty report would look like a month without use."""
    from fairgate.infra.store import sqlite_path

    if source.store.kind == "memory":
        raise click.ClickException(
            'a store of kind "memory" exists only inside its gateway; ask it for GET /admin/spend'
        )
    if source.store.kind == "sqlite":
        path = sqlite_path(source.state_dir)
        try:
            path.stat()
        except OSError as error:
            raise click.ClickException(
                f"there is no store to read at {path} ({error.strerror});"
                " name the gateway's configuration with -c, or its folder with --state-dir"
            ) from None


async def _replay(db: Database, source: Source) -> None:
    from fairgate.infra.store import StoreError
    from fairgate.records.accounting.journal import Disk
    from fairgate.records.accounting.replay import BatchWriter, Replayer

    disk, folder = Disk(), source.state_dir / "journal"
    writer = BatchWriter(db, batch_size=source.store.batch_size, half_life=source.half_life)
    replayer = Replayer(writer, disk, folder)
    try:
        problem = None if await replayer.replay_orphans() else "a journal could not be read"
        await replayer.copy_live()
    except (OSError, StoreError) as error:
        # Someone who may only read the store still gets what it holds.
        problem = str(error)
    finally:
        disk.close()
    if problem:
        click.echo(f"Warning: records still in {folder} may be missing: {problem}", err=True)
