"""What happened in a replay, request by request, and the figures that follow from it.

Most figures are areas under a count of overlapping spans of time; see `Level`.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import ceil
from typing import Literal

from fairgate.toolkit.replay.workload import Client, Request

Span = tuple[float, float]

# "too_large": for the pool or for an engine's KV cache. "cut_off": cancelled for an owner.
Fate = Literal["answered", "too_large", "queue_full", "queue_timeout", "no_engine", "cut_off"]


@dataclass(slots=True, eq=False)
class Outcome:
    """What became of one request."""

    client: Client
    request: Request
    arrived: float
    ended: float = 0.0
    fate: Fate = "answered"
    granted: float | None = None
    first_token: float | None = None
    engine: str | None = None
    borrowed: bool = False
    queued: tuple[Span, ...] = ()  # in the gateway
    running: tuple[Span, ...] = ()  # in a slot of an engine
    discarded: tuple[Span, ...] = ()  # in a slot too, but in a call that was then closed
    reclaims: int = 0  # times that it was paused or closed
    step_seconds: float = 0.0  # reading its prompt, and its even part of the steps that decoded it
    cached_tokens: int = 0
    usage: float = 0.0  # as fair share counts it

    @property
    def wait(self) -> float | None:
        """Until its first token, in the gateway and in the engine."""
        return None if self.first_token is None else self.first_token - self.arrived

    @property
    def longest_pause(self) -> float:
        """The longest that it stood in an engine without a slot."""
        stops = [self.granted or 0.0, *(end for _, end in self.running)]
        gaps = (start - stop for stop, (start, _) in zip(stops, self.running, strict=False))
        return max(gaps, default=0.0)


@dataclass(slots=True)
class History:
    """The result of a replay."""

    capacity: int  # of the upstreams that are up
    reserved: dict[str, int]  # by organisation
    outcomes: list[Outcome] = field(default_factory=list)  # in order of arrival
    recomputed: list[tuple[float, float]] = field(default_factory=list)  # when, and slot-seconds

    @property
    def end(self) -> float:
        return max((outcome.ended for outcome in self.outcomes), default=0.0)


class Level:
    """How many of some spans are open at each moment."""

    def __init__(self, spans: Iterable[Span]) -> None:
        changes: Counter[float] = Counter()
        for start, end in spans:
            changes[start] += 1
            changes[end] -= 1
        self._times = sorted(time for time, change in changes.items() if change)
        self._counts = list(accumulate(changes[time] for time in self._times))
        areas = (count * (end - start) for (start, end), count in self._stretches())
        self._areas = list(accumulate(areas, initial=0.0))

    def area(self, windows: Iterable[Span]) -> float:
        return sum(self._area_until(end) - self._area_until(start) for start, end in windows)

    def area_above(self, floor: int) -> float:
        return sum(max(0, n - floor) * (end - start) for (start, end), n in self._stretches())

    def at_least(self, count: int) -> list[Span]:
        """The stretches of time in which so many are open."""
        spans: list[Span] = []
        for (start, end), open_now in self._stretches():
            if open_now >= count:
                continues = spans and spans[-1][1] == start
                spans.append((spans.pop()[0] if continues else start, end))
        return spans

    def _stretches(self) -> Iterable[tuple[Span, int]]:
        return zip(pairwise(self._times), self._counts, strict=False)

    def _area_until(self, time: float) -> float:
        index = bisect_right(self._times, time) - 1
        if index < 0:
            return 0.0
        return self._areas[index] + self._counts[index] * (time - self._times[index])


def slots(outcomes: Iterable[Outcome]) -> Level:
    """Engine slots in use. A paused borrower has a grant, but no slot."""
    return Level(span for each in outcomes for span in (*each.running, *each.discarded))


def queue(outcomes: Iterable[Outcome]) -> Level:
    return Level(span for each in outcomes for span in each.queued)


def all_waiting(groups: Sequence[Iterable[Outcome]]) -> list[Span]:
    """The stretches of time in which every group has a request in the gateway's queue."""
    backlogs = Level(span for group in groups for span in queue(group).at_least(1))
    return backlogs.at_least(len(groups))


def utilisation(history: History, window: Span) -> float:
    """The part of the pool's slot-seconds that went into answers, and only once."""
    start, end = window
    kept = Level(span for each in history.outcomes for span in each.running).area([window])
    repeated = sum(seconds for at, seconds in history.recomputed if start <= at < end)
    return ratio(kept - repeated, history.capacity * (end - start))


def waits(outcomes: Iterable[Outcome]) -> list[float]:
    """Returns the times to first token, sorted."""
    return sorted(wait for each in outcomes if (wait := each.wait) is not None)


def percentile(ordered: Sequence[float], rank: float) -> float | None:
    """Returns a percentile by nearest rank, so it is always a value that occurred."""
    return ordered[max(ceil(len(ordered) * rank / 100), 1) - 1] if ordered else None


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
