"""Telling a full engine from one that is merely reading prompts. No I/O, and no wall clock.

Time is counted in the engine's own steps, one for each token of a running stream, so the same
rules hold at 10 tokens a second and at 10,000.
"""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["slots", "kv_blocks"]

# Enough for anything admitted to show, even when speculative decoding yields several at a time.
SETTLE_STEPS = 8


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The engine's gauges beside the state of our own streams."""

    step: int
    running: int
    waiting: int
    kv_usage: float
    open: int  # our streams that have not ended
    started: int  # those of them that have had a token
    stalled: bool  # one of those has stood still while the others went on
    preemptions: int  # by the engine's counter, since the load began

    @property
    def adds_up(self) -> bool:
        """All our requests have reached the scheduler, and it holds nothing else."""
        return self.running + self.waiting == self.open

    @property
    def preempted(self) -> bool:
        """vLLM counts a preemption only when its victim resumes, so the streams are read too."""
        paused = self.stalled and self.started > self.running and self.adds_up
        return paused or self.preemptions > 0

    @property
    def kv_is_full(self) -> bool:
        """There is no room for one more sequence of the average size."""
        return (1 - self.kv_usage) * self.running < self.kv_usage

    @property
    def is_blocked(self) -> bool:
        """Requests wait although every running one has had its prompt read.

        While a prompt is being read, others may wait for the step's token budget, which passes.
        """
        return self.waiting > 0 and 0 < self.running == self.started and self.adds_up


class LimitFinder:
    def __init__(self) -> None:
        self._blocked_since: Reading | None = None

    def feed(self, reading: Reading) -> Limit | None:
        """What holds the engine back, once that has lasted."""
        if reading.preempted:
            return "kv_blocks"
        first = self._blocked_since
        if not reading.is_blocked:
            self._blocked_since = None
        elif first is None or (first.running, first.open) != (reading.running, reading.open):
            self._blocked_since = reading
        elif reading.step - first.step >= SETTLE_STEPS:
            return "kv_blocks" if first.kv_is_full else "slots"
        return None
