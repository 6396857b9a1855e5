"""Runs a check that may never end, such as a user's pattern or schema, within a limit of CPU time.

It runs in a fork that the kernel ends. A signal handler would not do: `re` can scan a long answer
for half a minute between two looks at it, and a circular schema makes jsonschema's Rust panic.
The event loop goes on meanwhile, or the check would count toward other answers' latency.
"""

import asyncio
import json
import os
import signal
import socket
from collections.abc import Callable, Iterable
from typing import NoReturn

CHECK_SECONDS = 1.0

Check = Callable[[], Iterable[str]]


class Uncheckable(Exception):
    """An expectation cannot be applied, so the answer has neither passed nor failed."""


async def run_limited(field: str, check: Check) -> list[str]:
    """The problems that `check` finds. Raises Uncheckable, with `field` in the message."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if (child := os.fork()) == 0:
                _run_in_child(check, theirs.fileno())
        try:
            sent = await _read_all(ours)
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])  # noqa: ASYNC222 (it has ended)
    if status == -signal.SIGPROF:
        raise Uncheckable(f"{field} took over {CHECK_SECONDS:g} s on this answer; simplify it")
    found: list[str] | str = "its process died" if status else json.loads(sent)
    if isinstance(found, str):
        raise Uncheckable(f"{field} cannot be applied to this answer: {found}")
    return found


async def _read_all(source: socket.socket) -> bytes:
    source.setblocking(False)
    sent = b""
    while piece := await asyncio.get_running_loop().sock_recv(source, 65_536):
        sent += piece
    return sent


def _run_in_child(check: Check, pipe: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, CHECK_SECONDS)  # CPU time, so load cannot trip it
        found: list[str] | str
        try:
            found = list(check())
        except BaseException as error:  # a panic is no Exception
            circular = "RecursionError" in repr(error)
            found = "it refers to itself without end" if circular else repr(error)
        # Left open, so that its end tells the parent that there is nothing left to wait for.
        with os.fdopen(pipe, "w", closefd=False) as file:
            json.dump(found, file)
        os._exit(0)
    finally:
        os._exit(1)
