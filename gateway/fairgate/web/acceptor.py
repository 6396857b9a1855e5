"""Taking connections from a listening socket.

libuv takes one for each turn of the loop. A busy process turns only a few times a second, so new
clients would wait for seconds in its backlog.
"""

import asyncio
import logging
import socket
from collections.abc import Coroutine
from contextlib import suppress
from ssl import SSLContext
from typing import Any

from fairgate.web.app import App
from fairgate.web.incoming import make_request_id
from fairgate.web.protocol import ClientProtocol
from fairgate.wire.errors import ApiError

MAX_ACCEPTED_AT_ONCE = 256
MAX_REFUSED_AT_ONCE = 1024  # more are closed without a word
# After the system has refused, as when descriptors run out. Clients wait in the backlog.
PAUSE_SECONDS = 0.25
# For a refused client to send its request. Closing on unread bytes would reset it, unanswered.
REFUSAL_SECONDS = 1.0

_REFUSAL = (
    b"HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\n"
    b"content-length: %d\r\nretry-after: 1\r\nconnection: close\r\n\r\n%b"
)

log = logging.getLogger("fairgate")


class Acceptor:
    def __init__(self, listening: socket.socket, app: App, tls: SSLContext | None) -> None:
        self.connections: set[ClientProtocol] = set()
        self.opening: set[asyncio.Task[None]] = set()  # accepted, and perhaps in a TLS handshake
        self._coming: set[ClientProtocol] = set()  # those of them that were let in
        self._socket = listening
        self._app = app
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._failing = False
        listening.setblocking(False)
        self._listen()

    def stop(self) -> None:
        """Closes the socket. The connections stay."""
        if self._pause is not None:
            self._pause.cancel()
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()

    def _listen(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        taken = len(self.connections) + len(self._coming - self.connections)
        room = self._app.ctx.limits.max_connections - taken
        for number in range(MAX_ACCEPTED_AT_ONCE):
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                return self._rest(error)
            self._failing = False
            if number < room:
                client = ClientProtocol(
                    loop=self._loop, app=self._app, connections=self.connections
                )
                self._coming.add(client)
                self._begin(self._admit(accepted, client))
            elif len(self.opening) - len(self._coming) < MAX_REFUSED_AT_ONCE:
                self._begin(self._refuse(accepted))
            else:
                accepted.close()

    def _begin(self, work: Coroutine[Any, Any, None]) -> None:
        self.opening.add(task := self._loop.create_task(work))
        task.add_done_callback(self.opening.discard)

    def _rest(self, error: OSError) -> None:
        if not self._failing:
            log.warning("connections cannot be accepted: %s", error.strerror)
        self._failing = True
        self._loop.remove_reader(self._socket.fileno())
        self._pause = self._loop.call_later(PAUSE_SECONDS, self._listen)

    async def _admit(self, accepted: socket.socket, client: ClientProtocol) -> None:
        with suppress(OSError):  # the client has left, or has failed its handshake
            try:
                await self._open(accepted, client, client.limits.read_header_timeout)
            finally:
                self._coming.remove(client)

    async def _refuse(self, accepted: socket.socket) -> None:
        error = ApiError(503, "too_many_connections", "The gateway has too many connections open.")
        body = error.body(make_request_id())
        with suppress(OSError):
            transport = await self._open(accepted, asyncio.Protocol(), REFUSAL_SECONDS)
            try:
                if not transport.is_closing():
                    transport.write(_REFUSAL % (len(body), body))
                    await asyncio.sleep(REFUSAL_SECONDS)
            finally:
                transport.abort()

    async def _open(
        self, accepted: socket.socket, protocol: asyncio.Protocol, patience: float
    ) -> asyncio.Transport:
        options: dict[str, Any] = {}
        if self._tls:
            options["ssl_handshake_timeout"] = patience
            # The default would give the unsent end of an answer 30 s.
            options["ssl_shutdown_timeout"] = self._app.ctx.limits.write_timeout
        transport, _ = await self._loop.connect_accepted_socket(
            lambda: protocol, accepted, ssl=self._tls, **options
        )
        return transport
