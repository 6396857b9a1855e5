"""One listening socket in this process, without Sanic's worker manager."""

import asyncio
import socket
from time import monotonic
from typing import Any

from fairgate.config.schema import Address, Tls
from fairgate.web.app import App
from fairgate.web.certificates import Certificates
from fairgate.web.protocol import ClientProtocol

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
        self._server: Any = None
        self._closed_at: float | None = None

    def renew(self, tls: Tls | None) -> None:
        """Reads the certificate again, for new connections. A bad pair leaves the old one."""
        if self._tls and tls:
            self._tls.renew(tls)

    async def start(self, app: App, *, beside: bool = False) -> None:
        """With `beside`, another listener has started the application."""
        options: dict[str, Any] = {"start_serving": False}
        if self._tls:
            options["ssl_handshake_timeout"] = app.ctx.limits.read_header_timeout
            # The default would give the unsent end of an answer 30 s.
            options["ssl_shutdown_timeout"] = app.ctx.limits.write_timeout
        self._server = await app.create_server(
            sock=self._socket,
            ssl=self._tls,
            protocol=ClientProtocol,
            backlog=BACKLOG,
            access_log=False,
            asyncio_server_kwargs=options,
        )
        if not beside:
            await self._server.startup()
        await self._server.start_serving()

    async def drain(self, timeout: float) -> bool:
        """Takes no new connection, and waits for the requests. False if some still run."""
        self._server.app.ctx.draining = True
        self._server.server.close()
        connections, deadline = self._server.connections, monotonic() + timeout
        self._closed_at = self._closed_at or monotonic()
        settled = self._closed_at + LINGER_SECONDS
        await asyncio.sleep(0)  # for a connection that has just been accepted
        # One that is in its TLS handshake is not among the connections yet.
        while (connections or (self._tls and monotonic() < settled)) and monotonic() < deadline:
            if monotonic() >= settled:
                for connection in list(connections):
                    connection.close_if_idle_for(LINGER_SECONDS)
            await asyncio.sleep(0.02)
        return not connections

    async def close(self) -> None:
        if self._server is None:
            return self._socket.close()
        self._server.server.close()
        connections = list(self._server.connections)
        handlers = [connection._task for connection in connections if connection._task]
        for connection in connections:
            connection.abort()
        # Their `finally` blocks are where requests are recorded.
        if handlers:
            await asyncio.wait(handlers, timeout=5)
