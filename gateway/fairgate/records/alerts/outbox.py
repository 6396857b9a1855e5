"""Alerts and their pending deliveries in the store. Times are Unix seconds."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from fairgate.infra.store import Database

REMEMBER_SECONDS = 400 * 86400

_DETAILS = msgspec.json.Encoder(decimal_format="number")
_NEXT = """
    SELECT a.key, a.kind, a.subject, a.details, a.raised_ms, d.attempts, d.settled
    FROM alert_deliveries d JOIN alerts a ON a.key = d.key
    WHERE d.channel = $1 AND d.due_ms <= $2 ORDER BY d.due_ms, d.key LIMIT 1
"""
# The attempt's number is the lease: a holder that was overtaken no longer matches.
_HELD = "WHERE key = $1 AND channel = $2 AND attempts = $3"


class Alert(msgspec.Struct, frozen=True):
    """Something to tell people. Of all alerts with one `key`, only the first is delivered."""

    key: str
    kind: str
    subject: str
    details: dict[str, object]


class Delivery(msgspec.Struct, frozen=True):
    """One claimed attempt to send one alert over one channel."""

    channel: str
    key: str
    kind: str
    subject: str
    details_json: str
    raised_ms: int
    attempt: int
    settled: frozenset[str]

    @property
    def id(self) -> str:
        """An id that is the same for every attempt, and differs between installations."""
        return hashlib.sha256(f"{self.raised_ms} {self.key}".encode()).hexdigest()[:32]

    @property
    def raised(self) -> datetime:
        return datetime.fromtimestamp(self.raised_ms // 1000, UTC)


class Outbox:
    """The queue of deliveries, shared by all gateways on one store."""

    def __init__(self, db: Database) -> None:
        self._db = db

    async def add(self, alert: Alert, channels: Iterable[str], now: float) -> bool:
        """Stores an alert and its deliveries durably. False if its key is known already."""
        row = alert.key, alert.kind, alert.subject, details_json(alert), _ms(now)
        async with self._db.transaction() as session:
            await session.lock("alerts")
            if await session.fetch("SELECT 1 FROM alerts WHERE key = $1", alert.key):
                return False
            # The table grows only here, so this is all the cleaning that it needs.
            forgotten = _ms(now - REMEMBER_SECONDS)
            await session.execute("DELETE FROM alerts WHERE raised_ms < $1", forgotten)
            await session.execute(
                "INSERT INTO alerts (key, kind, subject, details, raised_ms)"
                " VALUES ($1, $2, $3, $4, $5)",
                *row,
            )
            for channel in channels:
                sql = "INSERT INTO alert_deliveries (key, channel, due_ms) VALUES ($1, $2, $3)"
                await session.execute(sql, alert.key, channel, _ms(now))
        return True

    async def next_due(self, channel: str) -> float | None:
        sql = "SELECT MIN(due_ms) FROM alert_deliveries WHERE channel = $1"
        [(due_ms,)] = await self._db.fetch(sql, channel)
        return None if due_ms is None else int(due_ms) / 1000

    async def claim(self, channel: str, now: float, lease: float) -> Delivery | None:
        """Takes the delivery that has been due longest, for `lease` seconds."""
        async with self._db.transaction() as session:
            await session.lock("alerts")
            rows = await session.fetch(_NEXT, channel, _ms(now))
            if not rows:
                return None
            key, kind, subject, details, raised_ms, attempts, settled = rows[0]
            sql = f"UPDATE alert_deliveries SET attempts = attempts + 1, due_ms = $4 {_HELD}"
            await session.execute(sql, key, channel, attempts, _ms(now + lease))
        done = frozenset(settled.split())
        return Delivery(channel, key, kind, subject, details, raised_ms, attempts + 1, done)

    async def postpone(self, delivery: Delivery, due: float, settled: Iterable[str] = ()) -> None:
        """Schedules the next attempt, which leaves out the `settled` recipients."""
        done = " ".join(sorted(delivery.settled.union(settled)))
        sql = f"UPDATE alert_deliveries SET due_ms = $4, settled = $5 {_HELD}"
        async with self._db.transaction() as session:
            await session.lock("alerts")
            await session.execute(
                sql, delivery.key, delivery.channel, delivery.attempt, _ms(due), done
            )

    async def finish(self, delivery: Delivery) -> None:
        """Deletes a delivery, even after its lease has run out, so that it is not sent again."""
        sql = "DELETE FROM alert_deliveries WHERE key = $1 AND channel = $2"
        async with self._db.transaction() as session:
            await session.lock("alerts")
            await session.execute(sql, delivery.key, delivery.channel)


def details_json(alert: Alert) -> str:
    return _DETAILS.encode(alert.details).decode()


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
