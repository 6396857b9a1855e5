import asyncio
from decimal import Decimal
from time import time
from types import SimpleNamespace

import pytest

from fairgate.admission.fairshare.messages import Ask
from fairgate.admission.leases import Claim
from fairgate.admission.local import MAX_HELD_WAITING_BYTES, LocalAdmission
from fairgate.admission.rates import Rates
from fairgate.records.budgets.book import BudgetBook
from fairgate.records.budgets.definitions import Budget


def test_the_bytes_that_wait_for_a_budget_are_bounded():
    book = BudgetBook()
    book.define([Budget(kind="key", name="k", max_cost=Decimal(1))], time())
    (meter,) = book.meters.values()
    meter.held = meter.left(time())
    admission = LocalAdmission(SimpleNamespace(book=book))

    async def ask():
        permit = await admission.enter(Claim("k", None, 1, (("key", "k"),), "m", "gpu_hours", 1, 1))
        await permit.acquire(None, Ask("r", "o", "t", "k", (), size=MAX_HELD_WAITING_BYTES // 2))

    async def three_at_once():
        tasks = [asyncio.create_task(ask()) for _ in range(3)]
        await asyncio.sleep(0)
        assert [task.done() for task in tasks] == [False, False, True]
        assert tasks[2].exception().code == "budget_held"
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(three_at_once())
    assert admission.lines[meter].size == 0


@pytest.mark.parametrize("rates", [None, Rates(tpm=2000)], ids=["unlimited", "limited"])
async def test_a_fallback_gives_back_what_was_taken(rates):
    admission = LocalAdmission(SimpleNamespace(book=BudgetBook()))
    permit = await admission.enter(Claim("k", rates, 1000, (), "m", "gpu_hours", 1, 1))
    permit.redirect(Claim("k", Rates(rpm=5), 400, (), "spare", "usd", 1, 1))
    permit.settle(500, 0)
    left = [(key.in_flight, key.tokens_taken) for key in admission.limiter.keys.values()]
    assert left == ([(0, pytest.approx(500, abs=50))] if rates else [])
