from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairgate.admission.fairshare.accounts import apportion


@pytest.mark.parametrize(
    ("capacity", "shares", "slots"),
    [
        (256, "0.8125 0.1875", [208, 48]),
        (16, "0.8125 0.1875", [13, 3]),
        (10, "0.8125 0.1875", [8, 2]),
        (10, "0.1 0.2 0.7", [1, 2, 7]),
        (10, "0.25 0.25 0", [3, 2, 0]),
        (2, "0.75 0.25", [1, 1]),
    ],
)
def test_known_apportionments(capacity, shares, slots):
    named = {f"org{n}": Decimal(share) for n, share in enumerate(shares.split())}
    assert list(apportion(capacity, named).values()) == slots


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5000), st.lists(st.integers(0, 125), max_size=8))
def test_everyone_is_within_a_slot_and_the_pool_is_never_overdrawn(capacity, thousandths):
    shares = {f"org{n}": Decimal(part) / 1000 for n, part in enumerate(thousandths)}
    slots = apportion(capacity, shares)
    assert sum(slots.values()) == capacity * sum(thousandths) // 1000
    assert all(abs(slots[name] - share * capacity) < 1 for name, share in shares.items())
