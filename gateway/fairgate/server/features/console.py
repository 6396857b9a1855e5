"""Serves the console under /ui. Its code and templates are loaded at the first visit."""

import asyncio
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from sanic import HTTPResponse, Request
from sanic.constants import HTTP_METHODS
from sanic.response import BaseHTTPResponse

from fairgate.admin.console import HEADERS
from fairgate.admin.handlers.health import add_sidecar_routes
from fairgate.server.core import Core

Serve = Callable[[Request], Awaitable[HTTPResponse]]


async def add_console(core: Core) -> None:
    add_sidecar_routes(core.router, core.backend, core.sidecars)
    console: Serve | None = None
    loading = asyncio.Lock()

    async def serve(request: Request, rest: str = "") -> HTTPResponse:
        nonlocal console
        async with loading:
            console = console or await asyncio.to_thread(_load, core)
        return await console(request)

    # As middleware, it also covers a refusal of the client's network.
    async def protect(request: Request, response: BaseHTTPResponse) -> None:
        response.headers.update(HEADERS)

    for name, path in {"console_home": "/ui", "console": "/ui/<rest:path>"}.items():
        core.app.route(path, methods=HTTP_METHODS, name=name, stream=True)(serve)
        core.app.register_named_middleware(protect, [core.app.generate_name(name)], "response")


def _load(core: Core) -> Serve:
    from fairgate.admin.console.site import Console

    config, url = core.live.config, urlsplit(core.url)
    everywhere = config.listen.host in ("", "0.0.0.0", "::")
    apart = f"{url.scheme}://{{host}}:{url.port}" if everywhere else core.url
    client_url = apart if config.admin_listen else None
    return Console(core.router, core.backend.sessions, core.audit, client_url).serve
