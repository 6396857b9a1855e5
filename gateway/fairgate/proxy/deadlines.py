"""Every running request's deadline, on one timer.

Hardly any request meets its deadline, so a timer for each would be made only to be cancelled.
"""

import asyncio
from time import monotonic

from fairgate.admission.alarm import Alarm
from fairgate.proxy.request import RequestState

# How late a deadline may be noticed. It bounds how often all of them are looked through.
SLACK_SECONDS = 0.05


class Deadlines:
    def __init__(self) -> None:
        self.running: dict[Deadline, RequestState] = {}
        self._alarm = Alarm(self._check, SLACK_SECONDS)

    def add(self, deadline: "Deadline", flight: RequestState) -> None:
        self.running[deadline] = flight
        self._alarm.ring_by(deadline.due)

    def expire_all(self) -> None:
        for deadline in self.running:
            deadline.expire()

    def _check(self) -> None:
        now = monotonic()
        for deadline in self.running:
            if deadline.due <= now:
                deadline.expire()
        if later := [deadline.due for deadline in self.running if deadline.due > now]:
            self._alarm.ring_by(min(later))


class Deadline:
    """As `asyncio.timeout`: it cancels its block, which then raises `TimeoutError`."""

    __slots__ = ("_all", "_cancels", "_expired", "_flight", "_task", "due")

    def __init__(self, deadlines: Deadlines, flight: RequestState, seconds: float) -> None:
        task = asyncio.current_task()
        assert task is not None
        self.due = monotonic() + seconds
        self._all, self._flight = deadlines, flight
        self._task, self._cancels = task, task.cancelling()
        self._expired = False

    def expired(self) -> bool:
        return self._expired

    def expire(self) -> None:
        if not self._expired:
            self._expired = True
            self._task.cancel()

    def __enter__(self) -> "Deadline":
        self._all.add(self, self._flight)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        del self._all.running[self]
        # If its client has left too, that cancellation goes on.
        only_ours = self._expired and self._task.uncancel() <= self._cancels
        if only_ours and kind is asyncio.CancelledError:
            raise TimeoutError from error
