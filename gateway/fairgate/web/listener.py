"""One listening socket in this process, without Sanic's worker manager."""

import asyncio
import socket
from time import monotonic
from typing import Any

from fairgate.config.schema import Address, Tls
from fairgate.web.acceptor import Acceptor
from fairgate.web.app import App
from fairgate.web.certificates import Certificates

BACKLOG = 4096
# In a drain, an idle connection stays this long for a request that may be on its way.
LINGER_SECONDS = 0.25


class Listener:
    """Binds at once, so that a busy port is reported before anything else is started."""

    def __init__(self, address: Address, tls: Tls | None) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._tls = Certificates.load(tls) if tls else None
        self._socket = socket.create_server(
            (address.host, address.port), family=family, backlog=BACKLOG
        )
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(
            address.host, address.host
        )
        host = f"[{host}]" if ":" in host else host
        self.address = self._socket.getsockname()
        self.url = f"{'https' if tls else 'http'}://{host}:{self.address[1]}"
        self._acceptor: Acceptor | None = None
        self._closed_at: float | None = None

    def renew(self, tls: Tls | None) -> None:
        """Reads the certificate again, for new connections. A bad pair leaves the old one."""
        if self._tls and tls:
            self._tls.renew(tls)

    async def start(self, app: App, *, beside: bool = False) -> None:
        """With `beside`, another listener has started the application."""
        if not beside:
            # Sanic prepares an application only for a server of its own, which then gives way.
            own: Any = await app.create_server(
                sock=self._socket.dup(),
                backlog=BACKLOG,
                access_log=False,
                asyncio_server_kwargs={"start_serving": False},
            )
            own.server.close()
            await own.startup()
        self._app = app
        self._acceptor = Acceptor(self._socket, app, self._tls)

    async def drain(self, timeout: float) -> bool:
        """Takes no new connection, and waits for the requests. False if some still run."""
        assert self._acceptor is not None
        self._app.ctx.draining = True
        self._acceptor.stop()
        connections, opening = self._acceptor.connections, self._acceptor.opening
        self._closed_at = self._closed_at or monotonic()
        deadline, settled = monotonic() + timeout, self._closed_at + LINGER_SECONDS
        while (connections or (opening and monotonic() < settled)) and monotonic() < deadline:
            if monotonic() >= settled:
                for connection in list(connections):
                    connection.close_if_idle_for(LINGER_SECONDS)
            await asyncio.sleep(0.02)
        return not connections

    async def close(self) -> None:
        if self._acceptor is None:
            return self._socket.close()
        self._acceptor.stop()
        connections, opening = list(self._acceptor.connections), list(self._acceptor.opening)
        handlers = [connection._task for connection in connections if connection._task]
        for task in opening:
            task.cancel()
        for connection in connections:
            connection.abort()  # type: ignore[no-untyped-call]
        # The handlers' `finally` blocks are where requests are recorded.
        if handlers or opening:
            await asyncio.wait([*handlers, *opening], timeout=5)
