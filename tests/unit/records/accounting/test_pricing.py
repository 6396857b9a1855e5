from decimal import Decimal
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from fairgate.infra.config.schema import Cost
from fairgate.infra.config.schema.prices import Above, Region, Tier
from fairgate.records.accounting.pricing import Prices
from fairgate.wire.usage import Usage


def prices(**per_mtok):
    return Prices(Cost(**{f"{kind}_per_mtok": Decimal(p) for kind, p in per_mtok.items()}))


def test_cache_writes_have_their_own_price():
    usage = Usage(prompt=6 + 159_217, cache_write=159_217, completion=2745)
    assert prices(input="5", cache_write="6.25", output="25").cost(usage) == 1_063_761_250_000


def test_cache_prices_default_to_the_input_price_but_may_be_zero():
    usage = Usage(prompt=10**6, cached=400_000, cache_write=100_000)
    assert prices(input="2").cost(usage) == 2 * 10**12
    assert prices(input="2", cached="0", cache_write="0").cost(usage) == 10**12


def test_a_request_is_rounded_once():
    fine = prices(input="0.0000003", output="0.0000003")
    assert fine.cost(Usage(prompt=1)) == 0
    assert fine.cost(Usage(prompt=1, completion=1)) == 1


def test_counts_that_do_not_add_up_never_give_a_refund():
    assert prices(input="9", cached="1").cost(Usage(prompt=1, cached=50, cache_write=7)) == 10**6


price = st.decimals(0, 1000, places=30)
count = st.integers(0, 2**29)


@given(st.tuples(price, price, price, price), st.tuples(count, count, count, count))
def test_cost_is_the_nearest_integer_to_the_exact_one(rates, counts):
    plain, completion, cached, written = counts
    usage = Usage(plain + cached + written, completion, cached, written)
    table = prices(**dict(zip(["input", "output", "cached", "cache_write"], rates, strict=True)))
    exact = sum(Fraction(rate) * n for rate, n in zip(rates, counts, strict=True)) * 10**6
    assert abs(table.cost(usage) - exact) <= Fraction(1, 2)


def test_fair_share_is_charged_the_cost_or_else_millions_of_tokens():
    usage = Usage(prompt=1_500_000, completion=500_000)
    priced = prices(input="2")
    assert priced.share_usage(usage, priced.cost(usage)) == 3.0
    for free in (Prices(None), Prices(Cost())):
        assert (free.unit, free.cost(usage), free.share_usage(usage, 0)) == ("gpu_hours", 0, 2.0)


def tiered(*thresholds):
    long = Above(prompt_tokens=100, input_per_mtok=Decimal(5))
    priority = Tier(name="priority", input_per_mtok=Decimal(2), above=thresholds)
    us = Region(name="us", multiplier=Decimal("1.5"))
    return Prices(Cost(input_per_mtok=Decimal(1), above=(long,), tier=(priority,), region=(us,)))


def test_a_tier_takes_over_the_thresholds_unless_it_has_its_own():
    usage = Usage(1000, tier="priority")
    assert tiered().cost(usage) == 10 * 10**9
    assert tiered(Above(prompt_tokens=100, input_per_mtok=Decimal(7))).cost(usage) == 7 * 10**9


def test_a_hold_is_at_the_dearest_price_that_its_prompt_reaches():
    assert tiered().most(100, 0) == 100 * 3 * 10**6
    assert tiered().most(101, 0) == 101 * 15 * 10**6
    assert prices(input="1", cache_write="2", output="3").most(10, 1) == 23 * 10**6
