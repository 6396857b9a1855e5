"""Usage that halves every `half_life` seconds."""

from math import exp2


class DecayedUsage:
    __slots__ = ("_amount", "_at", "_half_life")

    def __init__(self, half_life: float) -> None:
        self._half_life = half_life
        self._amount = 0.0
        self._at = 0.0

    def value(self, now: float) -> float:
        return self._amount * exp2(min(self._at - now, 0.0) / self._half_life)

    def add(self, amount: float, now: float) -> None:
        self._amount = self.value(now) + amount
        self._at = now
