"""The sessions with a server of the handshake revisions: one for each team, within a bound."""

import asyncio
from collections.abc import Awaitable, Callable

from fairgate.contracts.mcp import Object
from fairgate_sidecars.mcp.channel import Channel, Refused
from fairgate_sidecars.mcp.endpoint import Unavailable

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
