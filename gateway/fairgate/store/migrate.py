"""Applies `migrations/NNNN_name.sql` in order, all in one transaction.

Both databases run the same files. Text in `/*sqlite ... */` or `/*postgres ... */` is for one.
"""

from contextlib import suppress
from importlib.resources import files

from fairgate.store.database import Database
from fairgate.store.errors import StoreError

MIGRATION_TIMEOUT = 300.0

_VERSION = "SELECT COALESCE(MAX(version), 0) FROM schema_migrations"


async def migrate(db: Database) -> None:
    scripts = _scripts()
    # A current schema needs no lock and no right to write. A new database fails this query.
    with suppress(StoreError):
        if (await db.fetch(_VERSION))[0][0] == max(scripts):
            return
    async with db.transaction(MIGRATION_TIMEOUT) as session:
        await session.lock("migrations")
        await session.execute(
            "CREATE TABLE IF NOT EXISTS schema_migrations (version INTEGER PRIMARY KEY)"
        )
        current = (await session.fetch(_VERSION))[0][0]
        if current > max(scripts):
            raise StoreError(
                f"the database has schema version {current}, and this release of Fairgate knows"
                f" versions up to {max(scripts)}; run a newer release"
            )
        for version in sorted(scripts):
            if version > current:
                await session.script(scripts[version])
                await session.execute("INSERT INTO schema_migrations VALUES ($1)", version)


def _scripts() -> dict[int, str]:
    return {
        int(entry.name.partition("_")[0]): entry.read_text(encoding="utf-8")
        for entry in (files("fairgate.store") / "migrations").iterdir()
        if entry.name.endswith(".sql")
    }
