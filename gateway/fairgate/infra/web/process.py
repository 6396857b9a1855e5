"""Running as a process: the event loop, signals and the limit on open files."""

import asyncio
import resource
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

import uvloop


def run_until_signalled(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Runs `main`. The first SIGTERM or SIGINT sets its event, and a second one cancels it."""

    async def supervise() -> None:
        stop = asyncio.Event()
        task = asyncio.ensure_future(main(stop))

        def on_signal() -> None:
            if stop.is_set():
                task.cancel()
            stop.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
        with suppress(asyncio.CancelledError):
            await task

    _allow_many_sockets()
    uvloop.run(supervise())


def on_hangup(action: Callable[[], None]) -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, action)


def _allow_many_sockets() -> None:
    # A stream takes two descriptors, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**20 if hard == resource.RLIM_INFINITY else min(hard, 2**20)
    for limit in (wanted, 10_240):  # macOS refuses more than the second
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            return
