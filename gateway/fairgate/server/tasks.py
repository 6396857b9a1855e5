"""Background work. Every task has an owner that cancels and awaits it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any

from fairgate.infra.config.secrets import SecretError
from fairgate.infra.store import StoreError

RETRY_SECONDS = 60.0

log = logging.getLogger("fairgate")


class Tasks:
    """The gateway's background tasks, by name."""

    def __init__(self, leads: Callable[[], bool] = lambda: True) -> None:
        """`leads` is true on one replica at a time."""
        self._leads = leads
        self._named: dict[str, asyncio.Task[None]] = {}
        self._all: set[asyncio.Task[None]] = set()

    def run(self, name: str, work: Coroutine[Any, Any, None]) -> None:
        """Starts a task, in place of any that has the same name."""
        if name in self._named:
            self._named[name].cancel()
        task = self._named[name] = asyncio.create_task(work, name=name)
        self._all.add(task)
        task.add_done_callback(self._ended)

    def repeat(
        self, name: str, interval: Callable[[], float | None], job: Callable[[], Awaitable[object]]
    ) -> None:
        """Runs a job now and at every interval. A reload may change that, and None pauses it."""

        async def loop() -> None:
            last: float | None = None
            pause = float("inf")
            while True:
                seconds = interval()
                if seconds is not None and (
                    last is None or monotonic() >= last + min(seconds, pause)
                ):
                    last = monotonic()
                    pause = float("inf") if await _attempt(name, job) else RETRY_SECONDS
                await asyncio.sleep(min(seconds or 1, 1))

        self.run(name, loop())

    def repeat_on_one(
        self, name: str, interval: Callable[[], float | None], job: Callable[[], Awaitable[object]]
    ) -> None:
        """Repeats a job on one replica only. Runs can overlap when another takes over."""
        self.repeat(name, lambda: interval() if self._leads() else None, job)

    async def close(self) -> None:
        for task in self._all:
            task.cancel()
        await asyncio.gather(*self._all, return_exceptions=True)

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._all.discard(task)
        if not task.cancelled() and task.exception():
            log.error("%s has stopped", task.get_name(), exc_info=task.exception())


async def _attempt(name: str, job: Callable[[], Awaitable[object]]) -> bool:
    try:
        await job()
    except (StoreError, SecretError) as error:
        log.warning("%s failed and will be tried again: %s", name, error)
    except Exception:
        log.exception("%s failed and will be tried again", name)
    else:
        return True
    return False
