"""One timer for the earliest of many deadlines."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic


class Alarm:
    """Calls `ring` no later than the earliest time that it was given."""

    def __init__(self, ring: Callable[[], None], least_delay: float = 0.001) -> None:
        self._ring = ring
        self._least_delay = least_delay
        self._timer: asyncio.TimerHandle | None = None
        self._due = inf

    def ring_by(self, due: float) -> None:
        """Moves the timer forward to `due`, if it would ring later. An early ring is harmless."""
        if due < self._due:
            self.cancel()
            delay = max(due - monotonic(), self._least_delay)
            self._timer, self._due = asyncio.get_running_loop().call_later(delay, self._go_off), due

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._due = None, inf

    def _go_off(self) -> None:
        self._timer, self._due = None, inf
        self._ring()
