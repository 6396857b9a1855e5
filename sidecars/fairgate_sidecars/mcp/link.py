"""Everything that is asked of one tool server: its list, and a call.

The sessions with a server of the handshake revisions: one for each team, within a bound.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from mcp.shared import inbound

from fairgate.infra.config.schema.services import McpServer
from fairgate.wire.contracts.mcp import Call, Object, Outcome, Tool
from fairgate.wire.errors import quoted
from fairgate_sidecars.mcp import shapes
from fairgate_sidecars.mcp.channel import Channel, OnProgress, Refused, Spawn
from fairgate_sidecars.mcp.endpoint import Allowance, Endpoint, Malformed, Unavailable
from fairgate_sidecars.mcp.revisions import HANDSHAKE, MODERN

MAX_SESSIONS = 256

Work = Callable[[Channel], Awaitable[Object]]


class _Seat:
    def __init__(self) -> None:
        self.channel: Channel | None = None
        self.opening = asyncio.Lock()
        self.users = 0


class Sessions:
    def __init__(self, new_channel: Callable[[], Channel]) -> None:
        self._new_channel = new_channel
        self._seats: dict[str, _Seat] = {}  # least recently used first

    def __len__(self) -> int:
        return len(self._seats)

    async def run(self, team: str, work: Work) -> Object:
        seat = self._seats.pop(team) if team in self._seats else self._new_seat()
        self._seats[team] = seat
        seat.users += 1
        try:
            channel = await self._open(seat)
            try:
                return await work(channel)
            except Refused as refused:
                # Some servers say 400 where the protocol has 404. Either may have another cause,
                # so a ping must show that the request was turned away at the door.
                suspect = channel.session_id and refused.status in (400, 404)
                if not (suspect and await channel.has_expired()):
                    raise
            if seat.channel is channel:
                seat.channel = None
            return await work(await self._open(seat))
        finally:
            seat.users -= 1

    def end(self) -> None:
        for team in list(self._seats):
            self._end(team)

    async def _open(self, seat: _Seat) -> Channel:
        async with seat.opening:
            if seat.channel is None:
                channel = self._new_channel()
                try:
                    await channel.shake_hands()
                except BaseException:
                    channel.end()
                    raise
                seat.channel = channel
            return seat.channel

    def _new_seat(self) -> _Seat:
        if len(self._seats) >= MAX_SESSIONS:
            idle = next((team for team, seat in self._seats.items() if not seat.users), None)
            if idle is None:
                raise Unavailable(f"all {MAX_SESSIONS} sessions with it are busy")
            self._end(idle)
        return _Seat()

    def _end(self, team: str) -> None:
        if channel := self._seats.pop(team).channel:
            channel.end()


MAX_TOOLS = 5000
MAX_PAGES = 1000
MAX_LOGGED = 20
# No team has this name, so lists are read in a session of their own.
_NOBODY = ""

log = logging.getLogger("fairgate")


class Link:
    def __init__(self, settings: McpServer, connect_timeout: float, spawn: Spawn) -> None:
        self.settings = settings
        self.endpoint = Endpoint(settings, connect_timeout)
        offered = settings.protocol or HANDSHAKE[0]
        self.sessions = Sessions(lambda: Channel(self.endpoint, offered, spawn))
        self._stateless = Channel(self.endpoint, MODERN, spawn)
        self._modern: bool | None = None
        self._left_out: list[str] = []

    async def tools(self) -> list[Tool]:
        """All of them, or an error: half a list would look like tools that were removed."""
        try:
            async with asyncio.timeout(self.settings.timeout):
                try:
                    listed = await self._pages()
                except (Refused, Unavailable):
                    self._modern = None  # it may have been replaced by a server of another era
                    listed = await self._pages()
        except TimeoutError:
            raise Unavailable(self._too_slow()) from None
        tools: dict[str, Tool] = {}
        left_out = []
        for each in listed:
            await asyncio.sleep(0)  # checking thousands must not hold up calls
            try:
                tool = shapes.tool_of(each)
                if tools.setdefault(tool.name, tool) is not tool:
                    raise Malformed("it is listed twice, and the first stands")
            except Malformed as why:
                name = each.get("name") if isinstance(each, dict) else None
                left_out.append(f"{quoted(str(name))}: {why}")
        if left_out != self._left_out:
            for line in left_out[:MAX_LOGGED]:
                log.warning("mcp_server %s: left out the tool %s", self.settings.name, line)
        self._left_out = left_out
        return list(tools.values())

    async def call(self, call: Call, on_progress: OnProgress) -> Outcome:
        allowance = Allowance(self.settings.max_response_bytes)
        mirrored = inbound.mcp_param_headers(inbound.x_mcp_header_map(call.schema), call.arguments)
        mirrored[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(call.tool)
        again = {"inputResponses": call.input_responses, "requestState": call.request_state}

        async def send(channel: Channel) -> Object:
            params: Object = {"name": call.tool, "arguments": call.arguments}
            if channel.version == MODERN:
                params |= {name: value for name, value in again.items() if value is not None}
            return await channel.request(
                "tools/call",
                params,
                allowance,
                capabilities=call.capabilities,
                mirrored=mirrored,
                on_progress=on_progress if call.progress else None,
            )

        try:
            async with asyncio.timeout(self.settings.timeout):
                return shapes.outcome_of(await self._run(call.team, send), call.version)
        except TimeoutError:
            return shapes.failure("unavailable", self._too_slow())
        except Unavailable as error:
            return shapes.failure("unavailable", error)
        except Malformed as error:
            return shapes.failure("malformed", error)
        except Refused as refused:
            if refused.status != 200:
                self._modern = None
            return shapes.outcome_of_refusal(refused, call.version, self.endpoint.token)

    async def _pages(self) -> list[object]:
        allowance, params = Allowance(self.settings.max_response_bytes), Object()
        listed: list[object] = []
        for _ in range(MAX_PAGES):
            page = await self._run(_NOBODY, lambda on: on.request("tools/list", params, allowance))
            if not isinstance(page.get("tools"), list):
                raise Malformed("its answer has no list of tools")
            listed += page["tools"]
            if len(listed) > MAX_TOOLS:
                raise Malformed(f"it has more than {MAX_TOOLS} tools")
            cursor = page.get("nextCursor")
            if cursor is None or cursor == "":  # some servers end their lists with an empty one
                return listed
            if cursor == params.get("cursor"):
                raise Malformed("its list goes round in a circle")
            params["cursor"] = cursor
        raise Malformed(f"its list has more than {MAX_PAGES} pages")

    async def _run(self, team: str, work: Work) -> Object:
        if await self._is_modern():
            return await work(self._stateless)
        return await self.sessions.run(team, work)

    async def _is_modern(self) -> bool:
        if self.settings.protocol is not None:
            return self.settings.protocol == MODERN
        if self._modern is None:
            versions = None
            try:
                with suppress(Malformed):
                    found = await self._stateless.request("server/discover", {})
                    versions = found.get("supportedVersions")
            except Refused as refused:
                if refused.status in (401, 403, 429, 502, 503, 504):  # these say nothing of its era
                    raise
            self._modern = isinstance(versions, list) and MODERN in versions
        return self._modern

    def _too_slow(self) -> str:
        return f"it did not answer within {self.settings.timeout:g} s"
