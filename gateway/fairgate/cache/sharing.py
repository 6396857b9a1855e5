"""One upstream call for identical requests in flight.

The first request *leads*: the call runs on its permit and at its cost. The others *follow*. The
call lasts while any of them is still there.
"""

import asyncio
from collections.abc import Callable, Coroutine
from enum import Enum
from typing import Any

from fairgate.cache.lru import Entry
from fairgate.wire.errors import ApiError


class Unshared(Enum):
    AGAIN = "again"  # it ended for the leader's own reasons, so one of the followers leads next
    ALONE = "alone"  # the answer was the leader's alone; taking turns would only form a line


Outcome = Entry | ApiError | Unshared


class SharedCall:
    def __init__(self, work: Coroutine[Any, Any, None]) -> None:
        self._task = asyncio.create_task(work)
        self._outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        self._present = 1

    @property
    def is_open(self) -> bool:
        return self._present > 0 and not self._outcome.done()

    def share(self, outcome: Outcome) -> None:
        """Only the first outcome counts."""
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    async def follow(self) -> Outcome:
        self._present += 1
        try:
            return await asyncio.shield(self._outcome)
        finally:
            self._leave()

    async def lead(self, is_late: Callable[[], bool]) -> None:
        """Outlasts its own cancellation until the call is over, so that the leader settles it."""
        cancelled: asyncio.CancelledError | None = None
        while not self._task.done():
            try:
                await asyncio.wait([self._task])
            except asyncio.CancelledError as error:
                if cancelled is None:
                    self._leave()
                if is_late():
                    self._task.cancel()
                cancelled = error
        if cancelled is None:
            return self._task.result()
        failure = None if self._task.cancelled() else self._task.exception()
        raise cancelled from failure

    def _leave(self) -> None:
        self._present -= 1
        if not self._present:
            self._task.cancel()
