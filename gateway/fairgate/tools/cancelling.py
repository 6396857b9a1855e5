"""The running calls that a client of the handshake revisions may cancel by notification."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fairgate.contracts.mcp import Id

# The key, the session that tells its clients apart, and the request's id.
Name = tuple[str, str, Id]


class Cancellable:
    def __init__(self) -> None:
        self._running: dict[Name, list[asyncio.Timeout]] = {}

    @asynccontextmanager
    async def running(self, name: Name) -> AsyncIterator[None]:
        """The block ends with `TimeoutError` if it is cancelled."""
        async with asyncio.timeout(None) as switch:
            self._running.setdefault(name, []).append(switch)
            try:
                yield
            finally:
                self._running[name].remove(switch)
                if not self._running[name]:
                    del self._running[name]

    def cancel(self, name: Name) -> None:
        """Of two calls that go by one name, neither is known to be meant."""
        calls = self._running.get(name, [])
        if len(calls) == 1 and not calls[0].expired():
            calls[0].reschedule(0)
