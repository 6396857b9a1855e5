"""The MCP tool gateway in a running gateway."""

from sanic import Request

from fairgate.admin.tools import add_tool_routes
from fairgate.server.core import Core
from fairgate.telemetry.traces import within
from fairgate.tools.allowlists import ToolAllowlists
from fairgate.tools.calls import Calls
from fairgate.tools.cancelling import Cancellable
from fairgate.tools.catalog import Catalog
from fairgate.tools.changes import ChangeWatch
from fairgate.tools.endpoint import McpEndpoint
from fairgate.tools.trail import Instruments


async def add_tools(core: Core) -> None:
    backend, live, sidecar = core.backend, core.live, core.sidecars["mcp"]
    allowlists = ToolAllowlists(backend.db, lambda: core.peers.announce("tools"))
    core.peers.on_change("tools", allowlists.forget)
    add_tool_routes(core.desk, backend, allowlists)

    catalog = Catalog(sidecar, ChangeWatch(backend.db, core.audit))
    catalog.configure(live.config)
    live.on_change.append(lambda: catalog.configure(live.config))
    core.stack.push_async_callback(catalog.close)

    endpoint = McpEndpoint(
        config=backend.config,
        max_body_bytes=lambda caller: live.site.policies.of(caller).max_body_bytes,
        authenticator=backend.authenticator,
        admission=backend.admission,
        audit=core.audit,
        sidecar=sidecar,
        catalog=catalog,
        allowlists=allowlists,
        calls=Calls(sidecar, catalog, allowlists, core.pipeline.guards.of),
        instruments=Instruments(core.metrics),
        cancellable=Cancellable(core.peers),
    )

    async def serve(request: Request) -> None:
        with within(core.pipeline.tracer.begin(request)):
            await endpoint.serve(request)

    methods = ["POST", "GET", "DELETE"]
    core.app.add_route(serve, "/mcp", methods, name="mcp", stream=True)
    core.metrics.sampled(
        "tool_server_up",
        "Whether a server gave its tool list when it was last asked.",
        "server",
        lambda: [
            ((name,), shelf.failure is None)
            for name, shelf in catalog.shelves.items()
            if shelf.tools or shelf.failure
        ],
    )
