"""Deletes old records, by whole days. Their roll-ups stay.

A record's own row is what makes its replay harmless. So before a row is deleted, the *horizon* is
moved past its day and committed, and the store takes no record from before the horizon again.
"""

import asyncio

from fairgate.infra.store import Database, Session
from fairgate.records.accounting.rollups import DAY_MS, day_of

ROWS_PER_BATCH = 5000
# Lets the ledgers of other processes take SQLite's write lock.
PAUSE = 0.05


async def horizon_ms(source: Database | Session) -> int:
    """The midnight before which records may be gone. Zero if none was ever deleted."""
    return int((await source.fetch("SELECT time_ms FROM usage_horizon"))[0][0])


async def prune_usage(db: Database, retention: float, now: float) -> int:
    """Delete the days that ended `retention` seconds or more before `now`, and count the records.

    Any number of processes may run this at once, and the next pass finishes an interrupted one.
    """
    horizon = await _advance_horizon(db, day_of(int(max(0, now - retention) * 1000)))
    deleted = start = 0
    while True:
        count, start = await _delete_batch(db, start, horizon)
        deleted += count
        if count < ROWS_PER_BATCH:
            return deleted
        await asyncio.sleep(PAUSE)


async def _advance_horizon(db: Database, cutoff_ms: int) -> int:
    """Moves the horizon only past existing records, since later arrivals before it are refused."""
    async with db.transaction() as session:
        sql = "SELECT MAX(time_ms) FROM usage_records WHERE time_ms < $1"
        newest = (await session.fetch(sql, cutoff_ms))[0][0]
        if newest is not None:
            await session.execute(
                "UPDATE usage_horizon SET time_ms = $1 WHERE time_ms < $1", day_of(newest) + DAY_MS
            )
        return await horizon_ms(session)


async def _delete_batch(db: Database, start_ms: int, end_ms: int) -> tuple[int, int]:
    """Deletes one batch, and returns its size and the time at which the next starts.

    Starting there saves PostgreSQL from walking over the dead rows again.
    """
    async with db.transaction() as session:
        await session.lock("retention")
        keys = await session.fetch(
            "SELECT time_ms, id FROM usage_records WHERE time_ms >= $1 AND time_ms < $2"
            f" ORDER BY time_ms, id LIMIT {ROWS_PER_BATCH}",
            start_ms,
            end_ms,
        )
        if not keys:
            return 0, end_ms
        await session.execute(
            "DELETE FROM usage_records"
            " WHERE time_ms >= $1 AND time_ms <= $2 AND (time_ms < $2 OR id <= $3)",
            start_ms,
            *keys[-1],
        )
    return len(keys), keys[-1][0]
