"""The stage that holds an answer back while it is checked, with one call in flight at a time."""

import asyncio
from contextlib import suppress

from fairgate.guard.inspection import Inspection
from fairgate.guard.screening import Screening
from fairgate.guard.weave import Packed
from fairgate.web.app import as_api_error
from fairgate.wire.json import Object, encode
from fairgate.wire.readers import Event
from fairgate.wire.stages import Source, Stage

# Tokens gather for this long between two calls to the sidecar.
PAUSE_SECONDS = 0.1
# With this much waiting, the upstream is no longer read.
MAX_INBOX_BYTES = 256 * 1024


class GuardStage:
    """Its attempt owns it: it awaits `drained`, and calls `close` on every exit."""

    def __init__(self, screening: Screening, source: Source, then: Stage) -> None:
        self._screening = screening
        self._source = source
        self._then = then
        self._inbox: list[Packed] = []
        self._size = 0
        self._last = self._whole = False
        self._arrived = asyncio.Event()
        self._urgent = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def answer(self, members: Object) -> None:
        self._whole = True
        self.events([(b"", members)], last=True)

    def events(self, events: list[Event], *, last: bool) -> None:
        for name, members in events:
            self._inbox.append((name, data := encode(members)))
            self._size += len(data)
        self._last = last
        self._arrived.set()
        if last or self._size > MAX_INBOX_BYTES:
            self._urgent.set()
            self._source.hold(not last)
        if self._task is None:
            self._task = asyncio.create_task(self._run())

    async def drained(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task])

    def close(self) -> None:
        """What is still held is thrown away."""
        if (task := self._task) is not None:
            self._task = None
            task.cancel()
            self._screening.review.tally.close(self._screening.plan.post)

    async def _run(self) -> None:
        inspection = Inspection(self._screening)
        try:
            while not await self._pass_on(inspection):
                with suppress(TimeoutError):
                    async with asyncio.timeout(PAUSE_SECONDS):
                        await self._urgent.wait()
                await self._arrived.wait()
        except Exception as error:
            self._source.refuse(as_api_error(error))

    async def _pass_on(self, inspection: Inspection) -> bool:
        taken, last = self._inbox, self._last
        self._inbox, self._size = [], 0
        self._arrived.clear()
        self._urgent.clear()
        self._source.hold(False)
        events = await inspection.take(taken, last=last, whole=self._whole)
        if self._whole:
            self._then.answer(events[0][1])
        elif events or last:
            self._then.events(events, last=last)
        return last
