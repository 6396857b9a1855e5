import asyncio
from decimal import Decimal
from time import time
from types import SimpleNamespace

import pytest

from fairgate.admission.fairshare.messages import Ask
from fairgate.admission.leases import Claim
from fairgate.admission.local import LocalAdmission
from fairgate.admission.rates import Rates
from fairgate.records.budgets.book import BudgetBook
from fairgate.records.budgets.definitions import Budget
from fairgate.records.budgets.lines import MAX_WAITING_BYTES


def test_a_full_line_turns_away_the_newest_of_the_key_with_most():
    book = BudgetBook()
    book.define([Budget(kind="key", name="k", max_cost=Decimal(1))], time())
    (meter,) = book.meters.values()
    meter.held = meter.left(time())
    admission = LocalAdmission(SimpleNamespace(book=book))

    async def ask(key):
        claim = Claim(key, None, 1, (("key", "k"),), "m", "gpu_hours", 1, 1, 60)
        permit = await admission.enter(claim)
        await permit.acquire(None, Ask("r", "o", "t", key, (), size=MAX_WAITING_BYTES // 2))

    async def three_at_once():
        tasks = [asyncio.create_task(ask(key)) for key in ("flood", "flood", "other")]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        assert [task.done() for task in tasks] == [False, True, False]
        assert tasks[1].exception().code == "budget_held"
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(three_at_once())
    assert admission.lines.size == 0


@pytest.mark.parametrize("rates", [None, Rates(tpm=2000)], ids=["unlimited", "limited"])
async def test_a_fallback_gives_back_what_was_taken(rates):
    admission = LocalAdmission(SimpleNamespace(book=BudgetBook()))
    permit = await admission.enter(Claim("k", rates, 1000, (), "m", "gpu_hours", 1, 1))
    permit.redirect(Claim("k", Rates(rpm=5), 400, (), "spare", "usd", 1, 1))
    permit.settle(500, 0)
    left = [(key.in_flight, key.tokens_taken) for key in admission.limiter.keys.values()]
    assert left == ([(0, pytest.approx(500, abs=50))] if rates else [])
