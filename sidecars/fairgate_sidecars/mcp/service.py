"""The sidecar's routes, and its links to the configured servers."""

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
from fairgate_sidecars.mcp import reading
from fairgate_sidecars.mcp.channel import Refused
from fairgate_sidecars.mcp.endpoint import Malformed, Unavailable
from fairgate_sidecars.mcp.link import Link

TOKEN_SECONDS = 30.0
FAREWELL_SECONDS = 1.0

log = logging.getLogger("fairgate")


class Links:
    def __init__(self) -> None:
        self.named: dict[str, Link] = {}
        self._retiring: dict[Link, asyncio.TimerHandle] = {}
        self._asides: set[asyncio.Task[None]] = set()

    async def configure(self, config: Config) -> None:
        """A server whose block is unchanged keeps its sessions."""
        tokens = await asyncio.to_thread(lambda: list(map(_token_of, config.mcp_server)))
        kept = {link.settings: link for link in self.named.values()}
        connect_timeout = config.limits.connect_timeout
        links = [
            kept.pop(server) if server in kept else Link(server, connect_timeout, self._spawn)
            for server in config.mcp_server
        ]
        for link, token in zip(links, tokens, strict=True):
            link.endpoint.token = token
        self.named = {link.settings.name: link for link in links}
        later = asyncio.get_running_loop().call_later
        for link in kept.values():  # calls that are under way get their time
            self._retiring[link] = later(link.settings.timeout, self._retire, link)

    async def follow_tokens(self) -> None:
        while True:
            await asyncio.sleep(TOKEN_SECONDS)
            for link in list(self.named.values()):
                try:
                    link.endpoint.token = await asyncio.to_thread(_token_of, link.settings)
                except SecretError as error:
                    log.warning("mcp_server %s keeps its token: %s", link.settings.name, error)

    async def close(self) -> None:
        for link in (*self.named.values(), *self._retiring):
            self._retire(link)
        if self._asides:
            await asyncio.wait(self._asides, timeout=FAREWELL_SECONDS)
        for task in self._asides:
            task.cancel()
        await asyncio.gather(*self._asides, return_exceptions=True)

    async def list_tools(self, asked: api.ListServer, request: Request) -> api.ServerTools:
        try:
            return api.ServerTools(await self._find(asked.server).tools())
        except (Unavailable, Malformed, Refused) as error:
            raise ApiError(502, "server_failed", str(error)) from None

    async def call(self, call: api.Call, request: Request) -> None:
        link, gateway = self._find(call.server), Downstream(request)
        gateway.start_events({}, b"")

        def pass_on(progress: api.Progress) -> None:
            if not gateway.congested:
                gateway.write(frame(b"", encode(progress)))

        gateway.end(frame(b"", encode(await link.call(call, pass_on))))

    def _find(self, name: str) -> Link:
        if name not in self.named:
            raise ApiError(404, "unknown_server", "the sidecar's configuration lacks this server")
        return self.named[name]

    def _retire(self, link: Link) -> None:
        if timer := self._retiring.pop(link, None):
            timer.cancel()
        link.sessions.end()
        link.endpoint.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._asides.add(task)
        task.add_done_callback(self._asides.discard)


def _token_of(server: McpServer) -> str | None:
    token = read_secret(server.token_file) if server.token_file else None
    if token and not (token.isascii() and token.isprintable()):
        raise SecretError(f"the token of mcp_server {server.name} must be one line of ASCII")
    return token


async def _read(posted: api.Read, request: Request) -> api.Reading:
    return api.Reading(reading.read(posted))


async def _bind(call: api.Bind, request: Request) -> api.Bound:
    return reading.bind(call)


@asynccontextmanager
async def serve(host: Host) -> AsyncIterator[None]:
    links = Links()
    await links.configure(host.config)
    host.on_reload.append(links.configure)
    host.post(api.READ, api.Read, _read)
    host.post(api.BIND, api.Bind, _bind)
    host.post(api.LIST, api.ListServer, links.list_tools)
    host.post(api.CALL, api.Call, links.call)
    host.metrics.sampled(
        "tool_sessions",
        "Sessions with servers of the handshake revisions.",
        "server",
        lambda: [((name,), len(link.sessions)) for name, link in links.named.items()],
    )
    try:
        async with alongside(links.follow_tokens()):
            yield
    finally:
        await links.close()
