"""How one model has fared on one server: its circuit breaker, its pace and its counts.

Any failure makes a server cool down, so that others are preferred. After enough failures in a row
the cool-down turns strict: nothing is sent until it is over, and then one request, as a trial.
"""

# A trial that takes longer no longer keeps the next one waiting.
TRIAL_SECONDS = 60.0
# Until an answer has been timed.
ASSUMED_TOKENS_PER_SECOND = 20.0
_MEMORY = 0.95  # how much of the pace so far outlasts one more answer


class Breaker:
    __slots__ = ("_paced", "_written", "calls", "errors", "failures", "seconds", "shut", "skipped")

    def __init__(self) -> None:
        self.calls = self.errors = self.skipped = 0
        self.seconds = 0.0
        self.failures = 0  # in a row
        self.shut = 0.0  # until when; 0 while the breaker is closed
        self._written = self._paced = 0.0

    def begin_trial(self, now: float) -> None:
        self.shut = now + TRIAL_SECONDS

    def end_trial(self, began: float, now: float) -> bool:
        """Makes way for the next one, unless a verdict has come. Says whether it did."""
        if undecided := self.shut == began + TRIAL_SECONDS:
            self.shut = now
        return undecided

    def fail(self, limit: int, until: float) -> bool:
        """Whether that has opened the breaker."""
        self.failures += 1
        was_closed = not self.shut
        if 0 < limit <= self.failures:
            self.shut = until
        return was_closed and bool(self.shut)

    def recover(self) -> None:
        self.failures, self.shut = 0, 0.0

    def time(self, tokens: float, seconds: float) -> None:
        """A whole answer: the tokens of one sequence, and the time from the call to its end."""
        self._written = self._written * _MEMORY + tokens
        self._paced = self._paced * _MEMORY + seconds

    @property
    def tokens_per_second(self) -> float:
        return self._written / self._paced if self._paced else ASSUMED_TOKENS_PER_SECOND
