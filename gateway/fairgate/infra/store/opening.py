"""Opens the database that the `store` block describes."""

import asyncio
from contextlib import suppress
from pathlib import Path

from fairgate.infra.config import schema
from fairgate.infra.config.secrets import read_secret
from fairgate.infra.store.database import Database, Driver, StoreError
from fairgate.infra.store.migrate import migrate
from fairgate.infra.store.sqlite import SqliteDriver


def sqlite_path(state_dir: Path) -> Path:
    return state_dir / "fairgate.db"


async def open_database(settings: schema.Store, state_dir: Path) -> Database:
    """Connect, and bring the schema up to date."""
    db = await connect(settings, state_dir)
    try:
        await migrate(db)
    except BaseException:
        await db.close()
        raise
    return db


async def open_existing(settings: schema.Store, state_dir: Path) -> Database:
    """Connects without creating or migrating anything."""
    if settings.kind == "memory":
        raise StoreError('a store of kind "memory" can be read only by its own gateway')
    if await asyncio.to_thread(is_missing, settings, state_dir):
        raise StoreError(f"there is no database at {sqlite_path(state_dir)}")
    return await connect(settings, state_dir)


def is_missing(settings: schema.Store, state_dir: Path) -> bool:
    """Whether the store is an SQLite file that does not exist yet."""
    try:
        return settings.kind == "sqlite" and not sqlite_path(state_dir).is_file()
    except OSError as error:
        raise StoreError(f"cannot read {sqlite_path(state_dir)}: {error.strerror}") from error


async def connect(settings: schema.Store, state_dir: Path) -> Database:
    """Connects without checking the schema."""
    return Database(await _driver(settings, state_dir))


async def _driver(settings: schema.Store, state_dir: Path) -> Driver:
    if settings.kind == "memory":
        return SqliteDriver(None)
    if settings.kind == "sqlite":
        return SqliteDriver(_private_file(sqlite_path(state_dir)))
    if settings.dsn_file is None:
        raise StoreError('a store of kind "postgres" needs dsn_file')

    from fairgate.infra.store.postgres import PostgresDriver

    # On a thread, since the DSN may come from Vault.
    return await PostgresDriver.create(await asyncio.to_thread(read_secret, settings.dsn_file))


def _private_file(path: Path) -> Path:
    """Creates the file for its owner alone. SQLite's side files copy that mode."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise StoreError(f"cannot create {path}: {error.strerror}") from error
    return path.absolute()
