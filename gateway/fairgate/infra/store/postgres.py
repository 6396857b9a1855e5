"""The PostgreSQL driver: one small asyncpg pool for each lane."""

from __future__ import annotations

import os
import socket
import ssl
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import asyncpg

from fairgate.infra.store.database import (
    DataRejected,
    Lane,
    NoSuchTable,
    Row,
    Session,
    StoreError,
    Table,
    TableBusy,
    in_dialect,
)

POOL_SIZES: dict[Lane, int] = {"read": 4, "write": 3, "report": 2, "poll": 1}
CONNECT_TIMEOUT = 5.0

# SQLSTATE classes: bad data, a broken constraint, a value past a size limit.
_REJECTIONS = ("22", "23", "54")
_KINDS = {"42P01": NoSuchTable, "55P03": TableBusy, "40P01": TableBusy}
_FAILURES = (asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError, OSError)


class PostgresDriver:
    def __init__(self, pools: dict[Lane, asyncpg.Pool[Any]]) -> None:
        self._pools = pools

    @classmethod
    async def create(cls, dsn: str) -> PostgresDriver:
        """Makes the pools. They connect on demand, so they recover after an outage."""
        pools = {
            lane: await asyncpg.create_pool(
                dsn, min_size=0, max_size=size, timeout=CONNECT_TIMEOUT, reset=_no_reset
            )
            for lane, size in POOL_SIZES.items()
        }
        return cls(pools)

    @asynccontextmanager
    async def session(self, lane: Lane, timeout: float) -> AsyncIterator[Session]:
        pool = self._pools[lane]
        try:
            connection = await pool.acquire()
        except Exception as error:
            raise StoreError(f"cannot connect to PostgreSQL: {_reason(error)}") from None
        session = _Session(connection)
        try:
            async with session.transaction_for(lane, timeout):
                yield session
        finally:
            if not session.reusable:
                # A graceful close would wait for a server that may be unreachable.
                with suppress(asyncpg.InterfaceError):
                    connection.terminate()
                # What broke this connection has probably broken the idle ones too.
                await pool.expire_connections()
            await pool.release(connection)

    async def close(self) -> None:
        for pool in self._pools.values():
            pool.terminate()


class _Session:
    def __init__(self, connection: asyncpg.pool.PoolConnectionProxy[Any]) -> None:
        self._connection = connection
        self.reusable = False

    @asynccontextmanager
    async def transaction_for(self, lane: Lane, timeout: float) -> AsyncIterator[None]:
        if lane == "read":
            yield
            self.reusable = True
            return
        # The server gets the limit as well: a client that vanished must not keep its locks.
        limit = int(timeout * 1000) + 1000
        await self.script(
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = {limit};"
            f" SET LOCAL idle_in_transaction_session_timeout = {limit}"
        )
        try:
            yield
        except Exception as error:
            if isinstance(error, DataRejected) or not isinstance(error, StoreError):
                await self.script("ROLLBACK")
                self.reusable = True
            raise
        await self.script("COMMIT")
        self.reusable = True

    async def fetch(self, sql: str, *args: object) -> Sequence[Row]:
        with _converted_errors():
            return [tuple(row) for row in await self._connection.fetch(sql, *args)]

    async def execute(self, sql: str, *args: object) -> None:
        with _converted_errors():
            await self._connection.execute(sql, *args)

    async def script(self, sql: str) -> None:
        await self.execute(in_dialect("postgres", sql))

    async def insert(self, table: Table, rows: Sequence[Row], on_conflict: str) -> int:
        if not rows:
            return 0
        arrays = ", ".join(f"${n}::{kind}[]" for n, kind in enumerate(table.columns.values(), 1))
        sql = (
            f"INSERT INTO {table.name} ({', '.join(table.columns)})"
            f" SELECT * FROM unnest({arrays}) {on_conflict}"
        )
        with _converted_errors():
            status = await self._connection.execute(sql, *zip(*rows, strict=True))
        return int(status.rpartition(" ")[2])

    async def lock(self, name: str) -> None:
        await self.execute("SELECT pg_advisory_xact_lock(hashtext($1))", f"fairgate.{name}")


@contextmanager
def _converted_errors() -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        # Only the first line: the detail after it quotes rows.
        message = "PostgreSQL: " + (str(error).partition("\n")[0] or type(error).__name__)
        state = getattr(error, "sqlstate", None) or ""
        kind = DataRejected if state.startswith(_REJECTIONS) else _KINDS.get(state, StoreError)
        raise kind(message) from None


def _reason(error: Exception) -> str:
    """Describes a failure to connect. The error's text could quote a mistyped DSN's password."""
    match error:
        case asyncpg.InvalidAuthorizationSpecificationError():
            return "the server refused the user or the password"
        case asyncpg.InvalidCatalogNameError():
            return "the database does not exist"
        case asyncpg.PostgresError() | asyncpg.InternalClientError():
            return f"the server did not accept the connection ({type(error).__name__})"
        case TimeoutError():
            return f"no answer within {CONNECT_TIMEOUT:g} s"
        case socket.gaierror():
            return "the host name does not resolve"
        case ssl.SSLError():
            return "the TLS handshake failed"
        case OSError():
            return os.strerror(error.errno) if error.errno else "the server is unreachable"
        case _:
            return "the DSN is not valid; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE"


async def _no_reset(connection: object) -> None:
    """Sessions leave no state behind, so asyncpg's round trip on release is not needed."""
