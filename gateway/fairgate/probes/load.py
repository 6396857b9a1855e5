"""Streams held open on an engine that has no other traffic, and aborted on every way out."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from time import monotonic

from fairgate.config.diagnostics import counted
from fairgate.probes.engine import LOW_PRIORITY, Engine, ProbeError, new_prompt
from fairgate.probes.readings import SETTLE_STEPS, Reading
from fairgate.probes.stream import Clock, Stream
from fairgate.upstreams.metrics import Metrics

_POLL_SECONDS = 0.02
# The gauges trail the end of a request by up to a step.
_IDLE_SECONDS = 2.0
_DRAIN_SECONDS = 15.0
# Gauges and counters are not read in one instant, so a single odd look proves nothing.
_ODD_LOOKS = 3
_NO_METRICS = (
    "it has no vLLM metrics, which probes need; serve /metrics, and drop --disable-log-stats"
)


class Load:
    def __init__(self, engine: Engine, baseline: Metrics) -> None:
        self.engine = engine
        self.baseline = baseline
        self.streams: list[Stream] = []  # in the order they were sent, without the aborted
        self._tasks: list[asyncio.Task[None]] = []
        self._clock = Clock()
        self._pause = _POLL_SECONDS
        self._odd_looks = 0

    def send(self, prompt_tokens: int, tokens: int, priority: int = LOW_PRIORITY) -> Stream:
        stream = Stream(self.engine, self._clock, new_prompt(prompt_tokens), tokens, priority)
        self.streams.append(stream)
        self._tasks.append(stream.task)
        return stream

    def abort(self, stream: Stream) -> None:
        self.streams.remove(stream)
        stream.task.cancel()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def look(self) -> Reading:
        """The next reading. Raises if a stream has failed, or other traffic has come."""
        await asyncio.sleep(self._pause)
        asked = monotonic()
        metrics = await _metrics(self.engine)
        # Writing the page takes the engine's time, which must not be what is measured.
        self._pause = min(max(_POLL_SECONDS, monotonic() - asked), 0.25)
        for stream in self.streams:
            if stream.problem:
                raise ProbeError(stream.problem)
        self._refuse_company(metrics)
        still_open = [stream for stream in self.streams if not stream.finished]
        return Reading(
            step=self._clock.step,
            running=metrics.running,
            waiting=metrics.waiting,
            kv_usage=metrics.kv_usage,
            preemptions=metrics.preemptions - self.baseline.preemptions,
            open=len(still_open),
            started=sum(stream.started for stream in still_open),
            stalled=any(stream.stalled for stream in still_open),
        )

    async def hold_until(self, condition: Callable[[Reading], object]) -> Reading:
        """For streams that are meant to keep their places meanwhile."""
        while True:
            reading = await self.look()
            if reading.open < len(self.streams):
                raise ProbeError("a test request ended too soon; its context or output is short")
            if reading.adds_up and not self._odd_looks and condition(reading):
                return reading

    async def hold_for(self, steps: int = SETTLE_STEPS) -> Reading:
        end = self._clock.step + steps
        return await self.hold_until(lambda reading: reading.step >= end)

    def _refuse_company(self, metrics: Metrics) -> None:
        seen = metrics.present + metrics.finished - self.baseline.finished
        self._odd_looks = self._odd_looks + 1 if seen > len(self._tasks) else 0
        if self._odd_looks >= _ODD_LOOKS:
            raise ProbeError("other traffic reached the engine, so the probe made way for it")


@asynccontextmanager
async def loading(engine: Engine, seconds: float) -> AsyncIterator[Load]:
    """Raises TimeoutError if the block outlasts `seconds`."""
    load = Load(engine, await _idle(engine, _IDLE_SECONDS))
    try:
        async with asyncio.timeout(seconds):
            yield load
    finally:
        await load.close()
    # Whatever runs next must not take the last of these for other traffic.
    with suppress(ProbeError):
        await _idle(engine, _DRAIN_SECONDS)


async def _idle(engine: Engine, seconds: float) -> Metrics:
    deadline = monotonic() + seconds
    while (metrics := await _metrics(engine)).present:
        if monotonic() > deadline:
            others = counted(metrics.present, "other request")
            raise ProbeError(f"it is busy with {others}; try again when it is idle")
        await asyncio.sleep(5 * _POLL_SECONDS)
    return metrics


async def _metrics(engine: Engine) -> Metrics:
    if (metrics := await engine.metrics()) is None:
        raise ProbeError(_NO_METRICS)
    return metrics
