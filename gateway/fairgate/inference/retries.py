"""Whether one request tries a model again, on which upstream, and how soon."""

import random
from math import inf

from fairgate.config.schema import Config
from fairgate.wire.faults import Fault


class Retries:
    """An untried upstream is called at once. One that has failed is first given time."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._failures = 0
        self._ready: dict[str, float] = {}  # by engine: when it may be called again

    def note(self, engine: str, fault: Fault, now: float) -> None:
        longest, hint = self._config.retry_max_wait, fault.wait or 0
        backoff = min(self._config.retry_backoff * 2**self._failures, longest)
        self._failures += 1
        # The jitter is added to a hint too, or all who got it would come back together.
        wait = hint + random.uniform(backoff / 2, backoff)
        self._ready[engine] = now + wait if fault.retryable and hint <= longest else inf

    def best(self, engines: list[str]) -> list[str]:
        """Those of them to try next; none if it is time to give up."""
        left = [engine for engine in engines if self._ready.get(engine) != inf]
        if self._failures > self._config.retries or not left:
            return []
        return [each for each in left if each not in self._ready] or [min(left, key=self.ready)]

    def ready(self, engine: str) -> float:
        return self._ready.get(engine, 0.0)
