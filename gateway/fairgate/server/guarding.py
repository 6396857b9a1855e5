"""Guardrails in a running gateway."""

import asyncio

from fairgate.config.schema import Address
from fairgate.guard.memory import Memory
from fairgate.guard.review import Services
from fairgate.guard.tally import Books
from fairgate.guard.tickets import Tickets
from fairgate.guard.values import Guards
from fairgate.server.core import Core
from fairgate.web.listener import Listener


async def add_guardrails(core: Core) -> None:
    live, door = core.live, _Door(core)
    core.stack.push_async_callback(door.close)
    books, tickets = Books(core.metrics, core.audit.note), Tickets(live.secrets.master_key)
    guards = Guards(Services(core.sidecars["guardrails"], books, door.url, tickets, Memory()))

    def follow_configuration() -> None:
        guards.configure(live.config, live.secrets.master_key)

    follow_configuration()
    live.on_change.append(follow_configuration)
    core.pipeline.guards = guards


class _Door:
    """Where the sidecar calls guard models.

    Children get a loopback listener of their own, which takes only tickets. It needs no
    certificate, and stays open for the answers that are still being checked during a drain.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._listener: Listener | None = None
        self._opening = asyncio.Lock()

    async def url(self) -> str:
        core = self._core
        block = core.live.config.sidecars_needed().get("guardrails")
        if block and (block.gateway_url or block.urls):
            return block.gateway_url or core.url
        async with self._opening:
            if self._listener is None:
                listener = Listener(Address("127.0.0.1", 0), None)
                core.app.ctx.ticket_door = listener.address
                await listener.start(core.app, beside=True)
                self._listener = listener
        return self._listener.url

    async def close(self) -> None:
        if self._listener is not None:
            await self._listener.close()
