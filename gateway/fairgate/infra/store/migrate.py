"""Applies `migrations/NNNN_name.sql` in order, all in one transaction.

Both databases run the same files. Text in `/*sqlite ... */` or `/*postgres ... */` is for one.

A line `-- needs: N` in a file says that a release which knows the migrations up to N still works
once this one is applied. It is stored, because that release has never seen the file. Without the
line, only releases that have the file can open the database.
"""

import asyncio
import re
from importlib.resources import files
from typing import NamedTuple

from fairgate.infra.store.database import Database, NoSuchTable, Session, StoreError, TableBusy

MIGRATION_TIMEOUT = 300.0
# While a migration waits for a table, running gateways' queries wait behind it.
LOCK_SECONDS = 1
ATTEMPTS = 10
PAUSE_SECONDS = 1.0

_NEEDS = re.compile(r"^-- needs: (\d+)\s*$", re.MULTILINE)
_VERSION = "SELECT COALESCE(MAX(version), 0) FROM schema_migrations"
_NEEDED = """
    SELECT MAX(COALESCE(n.needs, m.version))
    FROM schema_migrations m LEFT JOIN schema_needs n ON n.version = m.version
"""
_TABLES = """
    CREATE TABLE IF NOT EXISTS schema_migrations (version INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS schema_needs (version INTEGER PRIMARY KEY, needs INTEGER NOT NULL);
"""


class TooNew(StoreError):
    """A later release has changed the schema in a way that this one cannot work with."""


class SchemaState(NamedTuple):
    version: int  # the database's
    known: int  # the last that this release has
    pending: list[str]


class _Migration(NamedTuple):
    name: str
    sql: str


async def schema_state(db: Database | None) -> SchemaState:
    """Reads the schema's version, without a lock or a write. `None` is a missing database."""
    return await _schema_state(db, _migrations())


async def migrate(db: Database) -> SchemaState:
    """Applies the pending migrations, and returns the state from before them."""
    migrations = _migrations()
    if not (before := await _schema_state(db, migrations)).pending:
        return before
    for attempt in range(ATTEMPTS):
        await asyncio.sleep(PAUSE_SECONDS if attempt else 0)
        try:
            async with db.transaction(MIGRATION_TIMEOUT) as session:
                return await _apply(session, migrations)
        except TableBusy:
            continue
    raise TableBusy(
        f"the migration found a table in use {ATTEMPTS} times, and has changed nothing;"
        " let long transactions end, such as a backup or a report, and try again"
    )


async def _apply(session: Session, migrations: dict[int, _Migration]) -> SchemaState:
    await session.lock("migrations")
    # The time-out starts after the lock above, since waiting for another migrator blocks nobody.
    await session.script(f"/*postgres SET LOCAL lock_timeout = '{LOCK_SECONDS}s'; */ {_TABLES}")
    before = await _schema_state(session, migrations)
    for version, (_, sql) in migrations.items():
        if version > before.version:
            await session.script(sql)
            await session.execute("INSERT INTO schema_migrations (version) VALUES ($1)", version)
            if needs := _NEEDS.search(sql):
                insert = "INSERT INTO schema_needs (version, needs) VALUES ($1, $2)"
                await session.execute(insert, version, int(needs[1]))
    return before


async def _schema_state(
    db: Database | Session | None, migrations: dict[int, _Migration]
) -> SchemaState:
    version, known = await _number(db, _VERSION) or 0, max(migrations)
    if version > known and (needed := await _number(db, _NEEDED) or version) > known:
        raise TooNew(
            f"the database has schema version {version}, which needs a release that knows version"
            f" {needed}, and this release of Fairgate knows versions up to {known};"
            " run a newer release, or restore a backup from before the upgrade"
        )
    pending = [each.name for number, each in migrations.items() if number > version]
    return SchemaState(version, known, pending)


async def _number(db: Database | Session | None, sql: str) -> int | None:
    try:
        return None if db is None else int((await db.fetch(sql))[0][0])
    except NoSuchTable:
        return None


def _migrations() -> dict[int, _Migration]:
    found = {
        int(entry.name.partition("_")[0]): _Migration(entry.name[:-4], entry.read_text("utf-8"))
        for entry in (files("fairgate.infra.store") / "migrations").iterdir()
        if entry.name.endswith(".sql")
    }
    return dict(sorted(found.items()))
