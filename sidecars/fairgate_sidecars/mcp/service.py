"""The MCP sidecar's routes, and the tool servers of the configuration in force."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from sanic import Request

from fairgate.infra.config.schema import Config
from fairgate.infra.config.schema.services import McpServer
from fairgate.infra.config.secrets import SecretError, read_secret
from fairgate.infra.web.downstream import Downstream
from fairgate.wire.contracts import mcp as api
from fairgate.wire.errors import ApiError
from fairgate.wire.json import encode
from fairgate.wire.sse import frame
from fairgate_sidecars.host import Host, alongside
from fairgate_sidecars.mcp import requests
from fairgate_sidecars.mcp.client import Refused
from fairgate_sidecars.mcp.servers import ToolServer
from fairgate_sidecars.mcp.transport import Malformed, Unavailable

TOKEN_SECONDS = 30.0
CLOSE_SECONDS = 1.0

log = logging.getLogger("fairgate")


class ToolServers:
    """The configured servers by name, and the routes that reach them."""

    def __init__(self) -> None:
        self.by_name: dict[str, ToolServer] = {}
        self._retiring: dict[ToolServer, asyncio.TimerHandle] = {}
        self._background: set[asyncio.Task[None]] = set()

    async def configure(self, config: Config) -> None:
        """Takes the new servers. One whose block is unchanged keeps its sessions."""
        tokens = await asyncio.to_thread(lambda: list(map(_token_of, config.mcp_server)))
        kept = {server.settings: server for server in self.by_name.values()}
        connect_timeout = config.limits.connect_timeout
        servers = [
            kept.pop(block) if block in kept else ToolServer(block, connect_timeout, self._spawn)
            for block in config.mcp_server
        ]
        for server, token in zip(servers, tokens, strict=True):
            server.transport.token = token
        self.by_name = {server.settings.name: server for server in servers}
        later = asyncio.get_running_loop().call_later
        for server in kept.values():  # calls that are under way get their time
            self._retiring[server] = later(server.settings.timeout, self._retire, server)

    async def refresh_tokens(self) -> None:
        """Reads the servers' tokens again every `TOKEN_SECONDS`, for ever."""
        while True:
            await asyncio.sleep(TOKEN_SECONDS)
            for server in list(self.by_name.values()):
                try:
                    server.transport.token = await asyncio.to_thread(_token_of, server.settings)
                except SecretError as error:
                    log.warning("mcp_server %s keeps its token: %s", server.settings.name, error)

    async def close(self) -> None:
        """Ends all sessions, and waits briefly for the servers to be told."""
        for server in (*self.by_name.values(), *self._retiring):
            self._retire(server)
        if self._background:
            await asyncio.wait(self._background, timeout=CLOSE_SECONDS)
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    async def list_tools(self, asked: api.ListServer, request: Request) -> api.ServerTools:
        try:
            return api.ServerTools(await self._find(asked.server).tools())
        except (Unavailable, Malformed, Refused) as error:
            raise ApiError(502, "server_failed", str(error)) from None

    async def call(self, call: api.Call, request: Request) -> None:
        server, gateway = self._find(call.server), Downstream(request)
        gateway.start_events({}, b"")

        def pass_on(progress: api.Progress) -> None:
            if not gateway.congested:
                gateway.write(frame(b"", encode(progress)))

        gateway.end(frame(b"", encode(await server.call(call, pass_on))))

    def _find(self, name: str) -> ToolServer:
        if name not in self.by_name:
            raise ApiError(404, "unknown_server", "the sidecar's configuration lacks this server")
        return self.by_name[name]

    def _retire(self, server: ToolServer) -> None:
        if timer := self._retiring.pop(server, None):
            timer.cancel()
        server.sessions.end()
        server.transport.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


def _token_of(server: McpServer) -> str | None:
    token = read_secret(server.token_file) if server.token_file else None
    if token and not (token.isascii() and token.isprintable()):
        raise SecretError(f"the token of mcp_server {server.name} must be one line of ASCII")
    return token


async def _read(posted: api.Read, request: Request) -> api.Reading:
    return api.Reading(requests.read(posted))


async def _bind(call: api.Bind, request: Request) -> api.Bound:
    return requests.bind(call)


@asynccontextmanager
async def serve(host: Host) -> AsyncIterator[None]:
    servers = ToolServers()
    await servers.configure(host.config)
    host.on_reload.append(servers.configure)
    host.post(api.READ, api.Read, _read)
    host.post(api.BIND, api.Bind, _bind)
    host.post(api.LIST, api.ListServer, servers.list_tools)
    host.post(api.CALL, api.Call, servers.call)
    host.metrics.sampled(
        "tool_sessions",
        "Sessions with servers of the handshake revisions.",
        "server",
        lambda: [((name,), len(server.sessions)) for name, server in servers.by_name.items()],
    )
    try:
        async with alongside(servers.refresh_tokens()):
            yield
    finally:
        await servers.close()
