"""Holds streams open on an engine that has no other traffic, and finds what limits it.

The streams are aborted on every way out. `LimitFinder` tells a full engine from one that is merely
reading prompts. It counts time in the engine's own steps, one for each token of a running stream,
so the same rules hold at 10 tokens a second and at 10,000.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Literal

import httpx
import msgspec

from fairgate.infra.config.diagnostics import counted
from fairgate.infra.config.schema import KIB, MIB
from fairgate.infra.transport.adapter import read_bounded
from fairgate.proxy.upstreams.metrics import EngineMetrics
from fairgate.toolkit.probes.engine import LOW_PRIORITY, Answer, Engine, ProbeError, new_prompt
from fairgate.wire.sse import EventSplitter

Limit = Literal["slots", "kv_blocks"]

# Enough for anything admitted to show, even when speculative decoding yields several at a time.
SETTLE_STEPS = 8
_POLL_SECONDS = 0.02
# The gauges trail the end of a request by up to a step.
_IDLE_SECONDS = 2.0
_DRAIN_SECONDS = 15.0
# Gauges and counters are not read in one instant, so one excess request proves nothing.
_EXCESS_READINGS = 3
_NO_METRICS = (
    "it has no vLLM metrics, which probes need; serve /metrics, and drop --disable-log-stats"
)
_QUEUE_LIMIT = "; a queue limit (--max-num-queued-reqs) turns owners away too"


@dataclass(frozen=True, kw_only=True)
class LoadReading:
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
        """Whether a stream was preempted. vLLM counts that only once the stream resumes."""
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
    """Tells from a series of readings whether slots or KV blocks have run out."""

    def __init__(self) -> None:
        self._blocked_since: LoadReading | None = None

    def feed(self, reading: LoadReading) -> Limit | None:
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


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _Usage | None = None


_decode = msgspec.json.Decoder(_Event).decode


class StepClock:
    """The steps that the engine has taken, as far as the streams show."""

    step = 0


class Stream:
    """One streamed test request. Only the number of its tokens is kept."""

    def __init__(
        self, engine: Engine, clock: StepClock, prompt: list[int], tokens: int, priority: int
    ) -> None:
        self.tokens = 0
        self.finished = False
        self.problem: str | None = None
        self._engine = engine
        self._clock = clock
        self._first_step = self._last_step = 0
        self.task = asyncio.create_task(self._run(prompt, tokens, priority))

    @property
    def started(self) -> bool:
        return self.tokens > 0

    @property
    def stalled(self) -> bool:
        return self.started and self._clock.step - self._last_step >= SETTLE_STEPS

    async def _run(self, prompt: list[int], tokens: int, priority: int) -> None:
        try:
            # Closing the answer closes the connection, which aborts the request in the engine.
            async with aclosing(await self._engine.stream(prompt, tokens, priority)) as response:
                await (self._follow if response.status_code == 200 else self._refused)(response)
        except ProbeError as error:
            self.problem = str(error)
        except httpx.HTTPError as error:
            self.problem = f"a test request failed: {self._engine.shown(str(error))}"
        except (ValueError, RecursionError):
            self.problem = "a test request was not answered with a stream of tokens"

    async def _follow(self, response: httpx.Response) -> None:
        splitter = EventSplitter(MIB)
        async for chunk in response.aiter_raw():
            for _, data in splitter.feed(chunk):
                if data == b"[DONE]":
                    self.finished = True
                else:
                    self._count(data)
        if not (self.finished and self.started):
            raise ProbeError("a test request was not answered with a whole stream of tokens")

    def _count(self, data: bytes) -> None:
        event = _decode(data)
        if event.choices is None:
            raise ProbeError(
                f"a test request failed: it {self._engine.describe(Answer(200, data))}"
            )
        # One event may carry many tokens, so the running total is the better count.
        tokens = event.usage.completion_tokens if event.usage else self.tokens + 1
        if not self.started:
            self._first_step = self._clock.step - tokens
        self.tokens = tokens
        self._clock.step = self._last_step = max(self._clock.step, self._first_step + tokens)

    async def _refused(self, response: httpx.Response) -> None:
        too_large = ProbeError(f"a test request was refused: it answered {response.status_code}")
        body = await read_bounded(response, 64 * KIB, too_large)
        refusal = self._engine.describe(Answer(response.status_code, body))
        hint = _QUEUE_LIMIT if response.status_code == 503 else ""
        raise ProbeError(f"a test request was refused: it {refusal}{hint}")


class Load:
    """The test requests that are on one engine, and readings of how it copes."""

    def __init__(self, engine: Engine, baseline: EngineMetrics) -> None:
        self.engine = engine
        self.baseline = baseline
        self.streams: list[Stream] = []  # in the order they were sent, without the aborted
        self._tasks: list[asyncio.Task[None]] = []
        self._clock = StepClock()
        self._pause = _POLL_SECONDS
        self._excess_readings = 0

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

    async def read(self) -> LoadReading:
        """The next reading. Raises if a stream has failed, or other traffic has come."""
        await asyncio.sleep(self._pause)
        asked = monotonic()
        metrics = await _metrics(self.engine)
        # Writing the page takes the engine's time, which must not be what is measured.
        self._pause = min(max(_POLL_SECONDS, monotonic() - asked), 0.25)
        for stream in self.streams:
            if stream.problem:
                raise ProbeError(stream.problem)
        self._stop_on_other_traffic(metrics)
        still_open = [stream for stream in self.streams if not stream.finished]
        return LoadReading(
            step=self._clock.step,
            running=metrics.running,
            waiting=metrics.waiting,
            kv_usage=metrics.kv_usage,
            preemptions=metrics.preemptions - self.baseline.preemptions,
            open=len(still_open),
            started=sum(stream.started for stream in still_open),
            stalled=any(stream.stalled for stream in still_open),
        )

    async def hold_until(self, condition: Callable[[LoadReading], object]) -> LoadReading:
        """Waits for a consistent reading that meets the condition. Raises if a stream ends."""
        while True:
            reading = await self.read()
            if reading.open < len(self.streams):
                raise ProbeError("a test request ended too soon; its context or output is short")
            if reading.adds_up and not self._excess_readings and condition(reading):
                return reading

    async def hold_for(self, steps: int = SETTLE_STEPS) -> LoadReading:
        end = self._clock.step + steps
        return await self.hold_until(lambda reading: reading.step >= end)

    def _stop_on_other_traffic(self, metrics: EngineMetrics) -> None:
        seen = metrics.present + metrics.finished - self.baseline.finished
        self._excess_readings = self._excess_readings + 1 if seen > len(self._tasks) else 0
        if self._excess_readings >= _EXCESS_READINGS:
            raise ProbeError("other traffic reached the engine, so the probe made way for it")


@asynccontextmanager
async def loading(engine: Engine, seconds: float) -> AsyncIterator[Load]:
    """Gives a `Load` on an idle engine. Raises TimeoutError if the block outlasts `seconds`."""
    load = Load(engine, await _idle(engine, _IDLE_SECONDS))
    try:
        async with asyncio.timeout(seconds):
            yield load
    finally:
        await load.close()
    # Whatever runs next must not take the last of these for other traffic.
    with suppress(ProbeError):
        await _idle(engine, _DRAIN_SECONDS)


async def _idle(engine: Engine, seconds: float) -> EngineMetrics:
    deadline = monotonic() + seconds
    while (metrics := await _metrics(engine)).present:
        if monotonic() > deadline:
            others = counted(metrics.present, "other request")
            raise ProbeError(f"it is busy with {others}; try again when it is idle")
        await asyncio.sleep(5 * _POLL_SECONDS)
    return metrics


async def _metrics(engine: Engine) -> EngineMetrics:
    if (metrics := await engine.metrics()) is None:
        raise ProbeError(_NO_METRICS)
    return metrics
