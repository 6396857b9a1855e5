"""The thread on which journal files are touched."""

import asyncio
import errno
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")

DISK_TIMEOUT = 5.0


class Disk:
    """Runs calls one at a time and in order. A disk that hangs looks like one that fails."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="fairgate-journal")
        self._busy_since: float | None = None

    async def run(self, work: Callable[[*Args], T], *args: *Args) -> T:
        since = self._busy_since
        # Calls must not pile up, each with its data, behind one that never returns.
        if since is None or monotonic() - since < DISK_TIMEOUT:
            job = asyncio.wrap_future(self._thread.submit(self._timed, lambda: work(*args)))
            try:
                async with asyncio.timeout(DISK_TIMEOUT):
                    return await job
            except TimeoutError:
                pass
        raise OSError(errno.EIO, f"the disk did not answer within {DISK_TIMEOUT:g} s")

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _timed(self, work: Callable[[], T]) -> T:
        self._busy_since = monotonic()
        try:
            return work()
        finally:
            self._busy_since = None
