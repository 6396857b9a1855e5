"""SQLite and PostgreSQL behind one interface. Features own their queries and write each once."""

from fairgate.store.database import Database, Session, Table, storable
from fairgate.store.errors import DataRejected, StoreError
from fairgate.store.opening import open_database, sqlite_path

__all__ = [
    "DataRejected",
    "Database",
    "Session",
    "StoreError",
    "Table",
    "open_database",
    "sqlite_path",
    "storable",
]
