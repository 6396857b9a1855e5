"""One of the ledger's steps, run in the background until it succeeds."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from fairgate.infra.store import StoreError

log = logging.getLogger(__name__)


class BackgroundJob:
    """Runs `work` a moment after it is wanted, and again until it succeeds.

    `work` returns False if it found nothing to write, which says nothing about `target`'s health.
    """

    def __init__(self, target: str, work: Callable[[], Awaitable[bool]]) -> None:
        self.wanted = asyncio.Event()
        self.error: Exception | None = None  # of the last run that had work
        self._target = target
        self._work = work
        self._lock = asyncio.Lock()

    async def run_forever(self, delay: float, pause_after_failure: float) -> None:
        while True:
            await self.wanted.wait()
            await asyncio.sleep(delay)
            self.wanted.clear()
            try:
                await self.run()
            except Exception:
                # `run` has logged it and asked for another run.
                await asyncio.sleep(pause_after_failure)

    async def run(self) -> None:
        async with self._lock:
            try:
                wrote = await self._work()
            except Exception as error:
                if self.error is None:
                    bug = not isinstance(error, OSError | StoreError)
                    log.error("usage is not reaching the %s: %s", self._target, error, exc_info=bug)
                self.error = error
                self.wanted.set()
                raise
            if wrote and self.error:
                log.info("usage is reaching the %s again", self._target)
                self.error = None
