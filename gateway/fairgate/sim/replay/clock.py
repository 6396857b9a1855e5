"""Virtual time: it jumps from one alarm to the next."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count


class Alarm:
    __slots__ = ("action", "at")

    def __init__(self, at: float, action: Callable[[], None]) -> None:
        self.at = at
        self.action: Callable[[], None] | None = action

    def cancel(self) -> None:
        self.action = None


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._alarms: list[tuple[float, int, Alarm]] = []
        self._serials = count()

    def at(self, time: float, action: Callable[[], None]) -> Alarm:
        """Alarms for the same moment go off in the order they were set."""
        alarm = Alarm(max(time, self.now), action)
        heappush(self._alarms, (alarm.at, next(self._serials), alarm))
        return alarm

    def run(self) -> None:
        while self._alarms:
            time, _, alarm = heappop(self._alarms)
            if alarm.action is not None:
                self.now = time
                alarm.action()
