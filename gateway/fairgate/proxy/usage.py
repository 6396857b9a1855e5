"""`GET /v1/usage`: what the caller's key has used today, and what it has left."""

import asyncio
from datetime import UTC, datetime
from time import time

from fairgate.infra.store import Database, StoreError
from fairgate.proxy.claims import scopes_of
from fairgate.records.accounting.ledger import Ledger
from fairgate.records.accounting.rollups import Totals, scope_totals
from fairgate.records.budgets.book import BudgetBook, exact, period_around
from fairgate.tenancy.authenticator import Caller
from fairgate.wire.errors import ApiError
from fairgate.wire.json import Object

# Of a wider scope's budget, a key learns what concerns it and not what others have spent.
_SHOWN = ("kind", "name", "model", "unit", "period", "remaining", "resets_at")
# How long a key's totals are used again, unless it is charged here meanwhile.
FRESH_SECONDS = 2.0

_Found = dict[tuple[str, str], Totals]


class OwnUsage:
    """Answers a key's questions about its own usage."""

    def __init__(self, db: Database, ledger: Ledger, book: BudgetBook) -> None:
        self._db = db
        self._ledger = ledger
        self._book = book
        self._recent: dict[str, asyncio.Task[_Found | None]] = {}  # by key

    def forget(self, key_id: str) -> None:
        self._recent.pop(key_id, None)

    async def _totals(self, key_id: str, today: float) -> _Found | None:
        """Returns today's totals from a recent read, since each read flushes the ledger."""
        if (reading := self._recent.get(key_id)) is None:
            reading = self._recent[key_id] = asyncio.create_task(self._read(key_id, today))
        return await asyncio.shield(reading)

    async def _read(self, key_id: str, today: float) -> _Found | None:
        reading = asyncio.current_task()
        try:
            await self._ledger.flush()
            return await scope_totals(self._db, "key", int(today) * 1000, [key_id])
        except StoreError:
            return None
        finally:
            asyncio.get_running_loop().call_later(FRESH_SECONDS, self._expire, key_id, reading)

    def _expire(self, key_id: str, reading: object) -> None:
        if self._recent.get(key_id) is reading:
            self.forget(key_id)

    async def of(self, caller: Caller) -> Object:
        now = time()
        today, _ = period_around(now, "day")
        if (found := await self._totals(caller.key_id, today)) is None:
            message = "Usage cannot be read at the moment."
            raise ApiError(503, "store_unavailable", message, headers={"retry-after": "5"})
        usage = {"key": caller.key_id, "day": datetime.fromtimestamp(today, UTC).date()}
        models = {model: _summed([totals]) for (_, model), totals in sorted(found.items())}
        meters = self._book.of_scopes(scopes_of(caller, caller.tags), now)
        views = [meter.view(now) for meter in meters]
        daily: Object = {}
        for view in sorted(views, key=lambda view: view.remaining, reverse=True):
            if (view.kind, view.period, view.model) == ("key", "day", ""):
                daily |= {
                    f"{view.unit}_daily": view.limit,
                    f"{view.unit}_remaining": view.remaining,
                }
        return {
            "usage": usage | _summed(list(found.values())) | {"models": models},
            "budget": daily,
            "budgets": [{name: getattr(view, name) for name in _SHOWN} for view in views],
        }


def _summed(totals: list[Totals]) -> Object:
    prompt = sum(each.prompt_tokens for each in totals)
    completion = sum(each.completion_tokens for each in totals)
    return {
        "calls": sum(each.requests for each in totals),
        "tokens": prompt + completion,
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "cost_usd": exact(sum(each.usd for each in totals)),
        "gpu_hours": exact(sum(each.gpu_hours for each in totals)),
    }
