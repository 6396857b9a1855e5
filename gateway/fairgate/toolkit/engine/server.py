"""The simulated engine's process: the listener, the runners, and the ways to stop them."""

import asyncio
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sanic.server import AsyncioServer

from fairgate.toolkit.engine.api.app import build_app
from fairgate.toolkit.engine.runner import Runner, Settings

_BACKLOG = 2048
_IDLE_CHECK_SECONDS = 0.1


async def serve(settings: Settings, listener: socket.socket, *, exit_with_stdin: bool) -> None:
    """Serves on `listener` until a signal comes or, if asked, standard input closes."""
    stop = _stop_event(exit_with_stdin)
    runners = [Runner(settings) for _ in range(settings.ranks)]
    # Any, because the methods of Sanic's server have no types.
    server: Any = await build_app(settings, runners).create_server(
        sock=listener,
        backlog=_BACKLOG,
        access_log=False,
        asyncio_server_kwargs={"start_serving": False},
    )
    await server.startup()
    await server.start_serving()
    print(f"listening on {_url(listener)}", flush=True)

    # If a task fails the group ends the process, which is better than an engine that hangs.
    async with asyncio.TaskGroup() as group:
        tasks = [
            *(group.create_task(runner.run()) for runner in runners),
            group.create_task(_close_idle_connections(server, settings.keep_alive_seconds)),
        ]
        await stop.wait()
        for task in tasks:
            task.cancel()
    closed = server.close()
    for connection in list(server.connections):
        connection.abort()
    await closed


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _stop_event(exit_with_stdin: bool) -> asyncio.Event:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    if exit_with_stdin:
        # A thread, because the loop cannot watch a stdin that is a file.
        threading.Thread(
            target=_after_stdin_ends,
            args=[lambda: loop.call_soon_threadsafe(stop.set)],
            daemon=True,
        ).start()
    return stop


def _after_stdin_ends(action: Callable[[], object]) -> None:
    with suppress(OSError):
        while os.read(0, 4096):
            pass
    with suppress(RuntimeError):  # a signal has closed the loop first
        action()


async def _close_idle_connections(server: AsyncioServer, seconds: float) -> None:
    # Sanic's own keep-alive check runs up to half the time-out late, which would hide the
    # mistakes of a client that reuses connections for too long.
    while True:
        await asyncio.sleep(_IDLE_CHECK_SECONDS)
        for connection in list(server.connections):
            last_active = connection._time  # zero for a moment after it is accepted
            if last_active and time.monotonic() - last_active > seconds:
                connection.close_if_idle()
