"""Stops sending requests to a server on which a model keeps failing.

Any failure makes a server cool down, so that others are preferred. After enough failures in a row
the cool-down turns strict: nothing is sent until it is over, and then one request, as a trial.
"""

# A trial that takes longer no longer keeps the next one waiting.
TRIAL_SECONDS = 60.0


class Breaker:
    """The circuit breaker of one model on one server, with its call counts."""

    __slots__ = ("calls", "errors", "failures", "open_until", "seconds", "skipped")

    def __init__(self) -> None:
        self.calls = self.errors = self.skipped = 0
        self.seconds = 0.0
        self.failures = 0  # in a row
        self.open_until = 0.0  # monotonic time until which it is open; 0 while it is closed

    def begin_trial(self, now: float) -> None:
        """Keeps other requests away while one tests the server."""
        self.open_until = now + TRIAL_SECONDS

    def end_trial(self, began: float, now: float) -> bool:
        """Allows the next trial if this one had no verdict, and returns whether it had none."""
        if undecided := self.open_until == began + TRIAL_SECONDS:
            self.open_until = now
        return undecided

    def fail(self, limit: int, until: float) -> bool:
        """Counts a failure, and returns whether that has opened the breaker."""
        self.failures += 1
        was_closed = not self.open_until
        if 0 < limit <= self.failures:
            self.open_until = until
        return was_closed and bool(self.open_until)

    def recover(self) -> None:
        self.failures, self.open_until = 0, 0.0
