"""Computes a request's cost from its tokens, in integer arithmetic."""

import math
from fractions import Fraction

from msgspec.structs import replace

from fairgate.infra.config import schema
from fairgate.wire.usage import AUDIO_TOKENS_PER_SECOND, Usage

# A cost is a whole number of these parts of its unit.
PARTS_PER_UNIT = 10**12
_MTOK = 10**6


def amount_text(parts: int) -> str:
    """Formats a cost in its unit, with every digit and no exponent."""
    whole, fraction = divmod(parts, PARTS_PER_UNIT)
    return f"{whole}.{fraction:012}".rstrip("0").rstrip(".")


class Prices:
    """A model's `cost` block, prepared for exact arithmetic."""

    def __init__(self, cost: schema.Cost | None) -> None:
        cost = cost or schema.Cost()
        self.unit: str = cost.unit
        write, hourly = cost.cache_write_per_mtok, cost.cache_write_1h_per_mtok
        write = cost.input_per_mtok if write is None else write
        prices = (
            cost.input_per_mtok,
            cost.output_per_mtok,
            cost.input_per_mtok if cost.cached_per_mtok is None else cost.cached_per_mtok,
            write,
            write if hourly is None else hourly,
        )
        # Over one denominator, so that a request is rounded once however fine the prices are.
        rates = [Fraction(price) * PARTS_PER_UNIT / _MTOK for price in prices]
        self._denominator = math.lcm(*(rate.denominator for rate in rates))
        self._input, self._output, self._cached, self._cache_write, self._cache_write_1h = (
            int(rate * self._denominator) for rate in rates
        )
        self._prices_tokens = any(rates)
        self._audio_second = Fraction(cost.audio_per_hour) * PARTS_PER_UNIT / 3600
        self._priced = self._prices_tokens or bool(self._audio_second)

    def for_audio(self, usage: Usage) -> Usage:
        """Converts audio usage to whichever of seconds and tokens the model has a price for."""
        if usage.audio_seconds and not self._audio_second:
            return replace(usage, audio_seconds=0, estimated=True)
        if usage.prompt and not (usage.audio_seconds or self._prices_tokens) and self._priced:
            seconds = math.ceil(usage.prompt / AUDIO_TOKENS_PER_SECOND)
            return replace(usage, audio_seconds=seconds, estimated=True)
        return usage

    def cost(self, usage: Usage) -> int:
        """The cost in 10^-12 of the unit, with a half rounded up."""
        if usage.audio_seconds:
            return math.floor(usage.audio_seconds * self._audio_second + Fraction(1, 2))
        # An upstream's counts may not add up; no more than the prompt is ever charged as input.
        cached = min(usage.cached, usage.prompt)
        written = min(usage.cache_write, usage.prompt - cached)
        hourly = min(usage.cache_write_1h, written)
        total = (
            (usage.prompt - cached - written) * self._input
            + cached * self._cached
            + (written - hourly) * self._cache_write
            + hourly * self._cache_write_1h
            + usage.completion * self._output
        )
        return (total + self._denominator // 2) // self._denominator

    def share_usage(self, usage: Usage, cost: int) -> float:
        """What fair share charges: the cost, or millions of tokens if every price is zero."""
        if self._priced:
            return cost / PARTS_PER_UNIT
        return (usage.prompt + usage.completion) / _MTOK
