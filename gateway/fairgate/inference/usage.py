"""`GET /v1/usage`: what the caller's key has used today, and what it has left."""

from datetime import UTC, datetime
from time import time

from fairgate.accounting.ledger import Ledger
from fairgate.accounting.scopes import Totals, scope_totals
from fairgate.budgets.book import Book
from fairgate.budgets.meter import exact, period_around
from fairgate.inference.asks import scopes_of
from fairgate.store import Database, StoreError
from fairgate.tenancy.authenticator import Caller
from fairgate.wire.errors import ApiError
from fairgate.wire.json import Object

# Of a wider scope's budget, a key learns what concerns it and not what others have spent.
_SHOWN = ("kind", "name", "model", "unit", "period", "remaining", "resets_at")


class OwnUsage:
    def __init__(self, db: Database, ledger: Ledger, book: Book) -> None:
        self._db = db
        self._ledger = ledger
        self._book = book

    async def of(self, caller: Caller) -> Object:
        now = time()
        today, _ = period_around(now, "day")
        try:
            await self._ledger.flush()
            found = await scope_totals(self._db, "key", int(today) * 1000, [caller.key_id])
        except StoreError:
            message = "Usage cannot be read at the moment."
            raise ApiError(
                503, "store_unavailable", message, headers={"retry-after": "5"}
            ) from None
        usage = {"key": caller.key_id, "day": datetime.fromtimestamp(today, UTC).date()}
        models = {model: _summed([totals]) for (_, model), totals in sorted(found.items())}
        meters = [
            m for scope in scopes_of(caller, caller.tags) for m in self._book.of_scope(scope, now)
        ]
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
