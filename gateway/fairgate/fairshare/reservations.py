"""Whole slots from fractional shares, by largest remainder (Hamilton's method)."""

from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from math import floor


def apportion(capacity: int, shares: Mapping[str, Decimal]) -> dict[str, int]:
    """Never hands out more than the shares add up to, so the rest of a pool is only ever lent."""
    quotas = {name: Fraction(share) * capacity for name, share in shares.items()}
    slots = {name: floor(quota) for name, quota in quotas.items()}
    left = floor(sum(quotas.values())) - sum(slots.values())
    # Ties go to the smaller owner, for whom one slot matters more.
    by_remainder = sorted(quotas, key=lambda name: (slots[name] - quotas[name], quotas[name], name))
    for name in by_remainder[:left]:
        slots[name] += 1
    return slots


def deal(slots: int, part: tuple[int, int], first: int = 0) -> int:
    """One hand's count when the slots numbered from `first` are dealt out like cards."""
    hand, hands = part
    return len(range(first + (hand - first) % hands, first + slots, hands))


def deal_reservations(reserved: Mapping[str, int], part: tuple[int, int]) -> dict[str, int]:
    """All hands add up to each reservation, and each hand's fit in its part of the pool."""
    mine, first = {}, 0
    for name in sorted(reserved):
        mine[name] = deal(reserved[name], part, first)
        first += reserved[name]
    return mine
