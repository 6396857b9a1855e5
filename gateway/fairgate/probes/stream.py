"""One streamed request of a probe. Only the number of its tokens is kept."""

import asyncio
from contextlib import aclosing

import httpx
import msgspec

from fairgate.config.schema import KIB, MIB
from fairgate.probes.engine import Answer, Engine, ProbeError
from fairgate.probes.readings import SETTLE_STEPS
from fairgate.transport.adapter import read_bounded
from fairgate.wire.sse import EventSplitter

_QUEUE_LIMIT = "; a queue limit (--max-num-queued-reqs) turns owners away too"


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _Usage | None = None


_decode = msgspec.json.Decoder(_Event).decode


class Clock:
    """The steps that the engine has taken, as far as the streams show."""

    step = 0


class Stream:
    def __init__(
        self, engine: Engine, clock: Clock, prompt: list[int], tokens: int, priority: int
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
