"""Decayed fair-share usage, kept as one running total for each pool and key.

A total and a new amount are both decayed to the later of their two times and then added. That
commutes, so batches may arrive in any order and from any number of writers.
"""

import math
from collections.abc import Sequence

from msgspec import Struct

from fairgate.infra.store import Database, Session, Table
from fairgate.records.accounting.record import Record

_TABLE = Table(
    "share_usage",
    {
        "pool": "text",
        "org": "text",
        "team": "text",
        "key_id": "text",
        "amount": "float8",
        "as_of_ms": "bigint",
    },
)


class ShareUsage(Struct, frozen=True):
    pool: str
    org: str
    team: str
    key_id: str
    amount: float


async def load_share_usage(db: Database, *, half_life: float, now: float) -> list[ShareUsage]:
    """Reads every total, decayed to `now` (Unix seconds)."""
    rate = _rate_per_ms(half_life)
    rows = await db.scan(f"SELECT {', '.join(_TABLE.columns)} FROM share_usage")
    # A clock that was set back must not make usage grow.
    return [
        ShareUsage(pool, org, team, key_id, amount * math.exp(-rate * max(0, now * 1000 - as_of)))
        for pool, org, team, key_id, amount, as_of in rows
    ]


async def add_share_usage(session: Session, records: Sequence[Record], half_life: float) -> None:
    """Adds records to their keys' totals.

    Call in the transaction that inserts `records`, and only if all of them were new.
    """
    rate = _rate_per_ms(half_life)
    groups: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        if record.pool and record.share_usage:
            owner = (record.pool, record.org, record.team, record.key_id)
            groups.setdefault(owner, []).append(record)
    # Sorted, so that writers lock rows in one order and cannot deadlock.
    rows = [(*owner, *_total(groups[owner], rate)) for owner in sorted(groups)]
    if rows:
        await session.insert(_TABLE, rows, _merge(rate))


def _total(records: Sequence[Record], rate: float) -> tuple[float, int]:
    as_of = max([record.time_ms for record in records])
    return sum([r.share_usage * math.exp(rate * (r.time_ms - as_of)) for r in records]), as_of


def _merge(rate: float) -> str:
    def decayed(this: str, other: str) -> str:
        age = f"GREATEST(0, {other}.as_of_ms - {this}.as_of_ms)"
        # Capped, because PostgreSQL treats an underflow as an error.
        return f"{this}.amount * exp(-LEAST(200, CAST({rate!r} AS DOUBLE PRECISION) * {age}))"

    return (
        "ON CONFLICT (pool, org, team, key_id) DO UPDATE SET"
        f" amount = {decayed('share_usage', 'excluded')} + {decayed('excluded', 'share_usage')},"
        " as_of_ms = GREATEST(share_usage.as_of_ms, excluded.as_of_ms)"
    )


def _rate_per_ms(half_life: float) -> float:
    return math.log(2) / (half_life * 1000)
