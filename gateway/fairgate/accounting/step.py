"""A background job that sleeps while there is nothing to do."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from fairgate.store import StoreError

log = logging.getLogger(__name__)


class Step:
    """Runs `work` a moment after it is wanted, and again until it succeeds.

    `work` returns False if it found nothing to write, which says nothing about `target`'s health.
    """

    def __init__(self, target: str, work: Callable[[], Awaitable[bool]]) -> None:
        self.wanted = asyncio.Event()
        self.failing = False
        self._target = target
        self._work = work
        self._turn = asyncio.Lock()

    async def run_forever(self, delay: float, pause_after_failure: float) -> None:
        while True:
            await self.wanted.wait()
            await asyncio.sleep(delay)
            self.wanted.clear()
            try:
                await self.run()
            except Exception:
                # `run` has logged it and asked for another turn.
                await asyncio.sleep(pause_after_failure)

    async def run(self) -> None:
        async with self._turn:
            try:
                wrote = await self._work()
            except Exception as error:
                if not self.failing:
                    bug = not isinstance(error, OSError | StoreError)
                    log.error("usage is not reaching the %s: %s", self._target, error, exc_info=bug)
                self.failing = True
                self.wanted.set()
                raise
            if wrote and self.failing:
                log.info("usage is reaching the %s again", self._target)
                self.failing = False
