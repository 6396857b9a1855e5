"""Waiting for a script that takes something, in a task that may be cancelled at any moment."""

import asyncio
from collections.abc import Callable, Sequence

from fairgate.replicas.link import Link
from fairgate.valkey import Argument


async def ask(
    link: Link,
    script: str,
    keys: Sequence[str],
    args: Sequence[Argument],
    undo: Callable[[bytes], None] | None = None,
) -> bytes | None:
    """None if the session has ended. If the caller is cancelled, `undo` gets the answer instead."""
    future: asyncio.Future[bytes | None] = asyncio.get_running_loop().create_future()

    def deliver(answer: bytes | None) -> None:
        if not future.done():
            future.set_result(answer)
        elif answer and undo:
            undo(answer)

    link.run(script, keys, args, deliver)
    try:
        return await future
    except asyncio.CancelledError:
        if not future.cancelled():
            deliver(future.result())
        raise
