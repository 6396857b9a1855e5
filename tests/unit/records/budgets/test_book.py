from decimal import Decimal

from fairgate.records.accounting.pricing import PARTS_PER_UNIT
from fairgate.records.budgets.book import BudgetBook

NOW = 1_800_000_000.0


def test_new_daily_caps_keep_what_a_key_has_spent_and_holds():
    book = BudgetBook()
    book.cap_keys({"tokens": Decimal(100)})
    (meter,) = book.daily("k", NOW)
    meter.spent, meter.held = 90 * PARTS_PER_UNIT, 5 * PARTS_PER_UNIT
    book.cap_keys({"usd": Decimal(2), "tokens": Decimal(95)})
    usd, tokens = (meter.view(NOW) for meter in book.daily("k", NOW))
    assert (tokens.remaining, tokens.held, usd.remaining) == (5, 5, 2)
    assert usd.resets_at == tokens.resets_at
    book.cap_keys({})
    assert book.of_scope(("key", "k"), NOW) == []
