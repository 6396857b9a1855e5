"""One listening socket in this process, without Sanic's worker manager."""

import asyncio
import socket
import ssl
from typing import Any

from fairgate.config.schema import Address, Tls
from fairgate.web.app import App
from fairgate.web.protocol import ClientProtocol

BACKLOG = 4096


class Listener:
    """Binds at once, so that a busy port is reported before anything else is started."""

    def __init__(self, address: Address, tls: Tls | None) -> None:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self._tls = _context(tls) if tls else None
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

    async def start(self, app: App, *, beside: bool = False) -> None:
        """With `beside`, another listener has started the application."""
        options: dict[str, Any] = {"start_serving": False}
        if self._tls:
            options["ssl_handshake_timeout"] = app.ctx.limits.read_header_timeout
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
        """Takes no new request, and waits for the others. False if some are still running."""
        self._server.app.ctx.draining = True
        self._server.server.close()
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout
        while self._server.connections and loop.time() < deadline:
            for connection in list(self._server.connections):
                # Closing would give an answer that is still on its way only 5 seconds more.
                if not connection.congested:
                    connection.close_if_idle()
            await asyncio.sleep(0.02)
        return not self._server.connections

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


def _context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tls.cert_file, tls.key_file)
    context.set_alpn_protocols(["http/1.1"])
    return context
