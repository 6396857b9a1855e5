"""The servers' tools, by both spellings of their names. A list is fetched when it is needed."""

import asyncio
import logging
import math
from collections.abc import Collection
from time import monotonic

from fairgate.infra.config.schema import Config
from fairgate.infra.config.schema.services import Mcp, McpServer
from fairgate.infra.sidecars.client import SidecarClient, SidecarError
from fairgate.infra.store import StoreError
from fairgate.proxy.mcp import names
from fairgate.proxy.mcp.allowlists import Allowed
from fairgate.proxy.mcp.changes import ChangeWatch
from fairgate.wire.contracts.mcp import LIST, ListServer, Object, ServerTools, Tool

# After a failure, and for a name that the list lacks, a server is asked again this soon.
RETRY_SECONDS = 5.0
# The sidecar keeps a server's time limit. This is for a sidecar that hangs.
GRACE_SECONDS = 5.0

log = logging.getLogger("fairgate")


class ToolListing:
    """One server's last complete list."""

    def __init__(self, settings: McpServer) -> None:
        self.settings = settings
        self.tools: dict[str, Tool] = {}
        self.aliases: dict[str, str] = {}
        self.failure: SidecarError | StoreError | None = None  # of the last fetch
        self.fetching: asyncio.Task[None] | None = None
        self.asked_at = self.answered_at = -math.inf

    def index(self, servers: Collection[str]) -> None:
        self.aliases = names.aliases(self.settings.name, self.tools, servers)


class ToolCatalog:
    def __init__(self, sidecar: SidecarClient, watch: ChangeWatch) -> None:
        self.shelves: dict[str, ToolListing] = {}
        self._sidecar = sidecar
        self._watch = watch
        self._settings = Mcp()
        self._fetches: set[asyncio.Task[None]] = set()

    def configure(self, config: Config) -> None:
        self._settings = config.mcp
        kept = {shelf.settings: shelf for shelf in self.shelves.values()}
        if tuple(kept) != config.mcp_server:
            self.shelves = {
                s.name: kept.pop(s) if s in kept else ToolListing(s) for s in config.mcp_server
            }
            for gone in kept.values():
                if gone.fetching:
                    gone.fetching.cancel()
            for shelf in self.shelves.values():
                shelf.index(self.shelves)

    async def close(self) -> None:
        for task in self._fetches:
            task.cancel()
        await asyncio.gather(*self._fetches, return_exceptions=True)

    async def listing(self, allowed: Allowed, *, modern: bool) -> list[Object]:
        shelves = [shelf for name, shelf in self.shelves.items() if allowed.some_of(name)]
        for shelf in shelves:
            self._refresh(shelf, self._settings.list_ttl)
        for shelf in shelves:
            # The wait runs from the start of the fetch, so a slow server is waited for once.
            left = shelf.asked_at + self._settings.list_wait - monotonic()
            if shelf.fetching and left > 0:
                await asyncio.wait([shelf.fetching], timeout=left)
        listed = []
        for shelf in (shelf for shelf in shelves if shelf.failure is None):
            server, spelt = shelf.settings.name, {t: alias for alias, t in shelf.aliases.items()}
            for name, tool in shelf.tools.items():
                if allowed.tool(server, name):
                    shown = f"{server}.{name}" if self._settings.separator == "." else spelt[name]
                    omitted = () if modern else tool.modern_only
                    members = {k: v for k, v in tool.definition.items() if k not in omitted}
                    listed.append({"name": shown, **members})
        return listed

    def spell(self, name: str) -> tuple[str, str]:
        """The server and the tool that a name in either spelling stands for, if they exist."""
        server, dot, tool = name.partition(".")
        if not dot and (owner := names.owner(name, self.shelves)):
            plain = name.removeprefix(owner + names.SEPARATOR)
            return owner, self.shelves[owner].aliases.get(name, plain)
        return server, tool

    async def find(self, name: str, allowed: Allowed) -> tuple[McpServer, Tool] | None:
        """Raises the failure of a server that is allowed, but whose list cannot be had."""
        server, tool = self.spell(name)
        shelf = self.shelves.get(server)
        if shelf is None or not allowed.some_of(server):
            return None
        self._refresh(shelf, self._settings.list_ttl)
        # A tool that is forbidden takes the same way as one that does not exist.
        if not (tool in shelf.tools and allowed.tool(server, tool)):
            self._refresh(shelf, RETRY_SECONDS)
            if shelf.fetching:
                await asyncio.wait([shelf.fetching])
            tool = shelf.aliases.get(name, tool)
        if not allowed.tool(server, tool):
            return None
        if tool in shelf.tools:
            return shelf.settings, shelf.tools[tool]
        if shelf.failure:
            raise shelf.failure.with_traceback(None)
        return None

    def _refresh(self, shelf: ToolListing, max_age: float) -> None:
        max_age = min(max_age, RETRY_SECONDS) if shelf.failure else max_age
        if shelf.fetching is None and monotonic() >= shelf.answered_at + max_age:
            shelf.asked_at = monotonic()
            shelf.fetching = task = asyncio.create_task(self._fetch(shelf))
            self._fetches.add(task)
            task.add_done_callback(self._fetches.discard)

    async def _fetch(self, shelf: ToolListing) -> None:
        name, timeout = shelf.settings.name, shelf.settings.timeout + GRACE_SECONDS
        try:
            found = await self._sidecar.call(LIST, ListServer(name), ServerTools, timeout=timeout)
            await self._watch.record(name, found.tools)
        except (SidecarError, StoreError) as error:
            if str(error) != str(shelf.failure):
                log.warning("mcp_server %s: its tools are not listed: %s", name, error)
            shelf.failure = error
        else:
            shelf.tools, shelf.failure = {tool.name: tool for tool in found.tools}, None
            shelf.index({name, *self.shelves})
        finally:
            shelf.fetching, shelf.answered_at = None, monotonic()
