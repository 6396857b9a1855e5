"""The running calls that a client of the handshake revisions may cancel by notification."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fairgate.contracts.mcp import Id
from fairgate.replicas.peers import Peers
from fairgate.tools.changes import digest

_TOPIC = "cancel"


class Cancellable:
    """A call goes by its key, the session that tells that key's clients apart, and its id."""

    def __init__(self, peers: Peers) -> None:
        self._running: dict[str, list[asyncio.Timeout]] = {}
        self._peers = peers
        peers.on_word(_TOPIC, self._cancel_here)

    @asynccontextmanager
    async def running(self, key: str, session: str, request: Id) -> AsyncIterator[None]:
        """The block ends with `TimeoutError` if it is cancelled."""
        name = digest([key, session, request])
        async with asyncio.timeout(None) as switch:
            self._running.setdefault(name, []).append(switch)
            try:
                yield
            finally:
                self._running[name].remove(switch)
                if not self._running[name]:
                    del self._running[name]

    def cancel(self, key: str, session: str, request: Id) -> None:
        if (name := digest([key, session, request])) in self._running:
            self._cancel_here(name)
        elif session:  # without one, each replica could be running another client's call
            self._peers.tell(_TOPIC, name)

    def _cancel_here(self, name: str) -> None:
        """Of two calls that go by one name, neither is known to be meant."""
        calls = self._running.get(name, [])
        if len(calls) == 1 and not calls[0].expired():
            calls[0].reschedule(0)
