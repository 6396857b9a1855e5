"""A virtual clock, and a simulated engine that runs on it.

While the engine only decodes, it sleeps until its next finish and takes those steps all at once.
If a request comes or goes before then, it takes the steps up to that moment instead.
"""

import sys
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

from fairgate.admission.fairshare.messages import Gauges
from fairgate.toolkit.engine.scheduler import Scheduler, SchedulerConfig
from fairgate.toolkit.engine.sequence import Sequence, Step, Timing


class Alarm:
    """An action that is due at a virtual time."""

    __slots__ = ("action", "at")

    def __init__(self, at: float, action: Callable[[], None]) -> None:
        self.at = at
        self.action: Callable[[], None] | None = action

    def cancel(self) -> None:
        self.action = None


class Clock:
    """Virtual time: it jumps from one alarm to the next."""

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


# Called when a step ends, with the time it began and the slot-seconds that it spent recomputing.
Listener = Callable[[Step, float, float], None]


class VirtualEngine:
    """Steps an engine's scheduler on the clock, and tells the listener of each step."""

    def __init__(
        self, config: SchedulerConfig, timing: Timing, clock: Clock, listener: Listener
    ) -> None:
        self._scheduler = Scheduler(config, timing)
        self._timing = timing
        self._clock = clock
        self._listener = listener
        self._alarm: Alarm | None = None  # None while it is idle
        self._began = 0.0
        self._foreseen = 0  # steps that are under way but not yet taken
        self._step = Step()
        self._wasted = 0.0
        self._preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """Raises ValueError for a sequence that the KV cache could never hold."""
        self._catch_up()
        self._scheduler.add(sequence)
        if self._alarm is None:
            if sharing := self._scheduler.sharing:
                sharing.note_rest(self._clock.now - self._began)
            self._alarm = self._clock.at(self._clock.now, self._begin)

    def gauges(self) -> Gauges:
        """What its /metrics would say."""
        return Gauges(len(self._scheduler.waiting), self._preemptions)

    def abort(self, sequence: Sequence) -> None:
        self._catch_up()
        self._scheduler.abort(sequence)

    def _begin(self) -> None:
        self._began = self._clock.now
        if self._scheduler.idle:
            self._alarm = None
        elif steps := self._scheduler.quiet_steps(sys.maxsize):
            self._foreseen = steps
            self._end_in(steps * self._timing.step_seconds)
        else:
            self._take(1)
            self._end_in(self._timing.seconds(self._step))

    def _catch_up(self) -> None:
        if self._foreseen and self._alarm is not None:
            self._alarm.cancel()
            # The step in progress is finished first, even if it began in this very instant.
            begun = int((self._clock.now - self._began) / self._timing.step_seconds) + 1
            self._take(min(begun, self._foreseen))
            self._end_in(self._timing.seconds(self._step))

    def _take(self, steps: int) -> None:
        self._foreseen = 0
        step = self._step = self._scheduler.advance(steps)
        self._preemptions += len(step.preempted)
        self._wasted = self._recomputing(step) if step.recomputed_tokens else 0.0

    def _recomputing(self, step: Step) -> float:
        """Reading a prompt again holds up the whole batch, and may take its slot several steps."""
        running = self._scheduler.running
        stall = step.recomputed_tokens * self._timing.prefill_seconds_per_token
        behind = sum(each.computed < each.lost for each in running)
        others = len(running) + len(step.finished) - behind
        return others * stall + behind * self._timing.seconds(step)

    def _end_in(self, seconds: float) -> None:
        self._alarm = self._clock.at(self._began + seconds, self._end)

    def _end(self) -> None:
        if self._foreseen:
            self._take(self._foreseen)
        step, began, wasted = self._step, self._began, self._wasted
        # An engine does not wait for the gateway, so a slot that frees is empty for one step.
        self._begin()
        self._listener(step, began, wasted)
