"""A way to the engine that breaks in the middle of an answer, when told to."""

import asyncio
import contextlib

import httpx


class Relay:
    def __init__(self, engine_url):
        self._port = httpx.URL(engine_url).port
        self._breaks = {}  # by a mark in the request: how many bytes of its answer get through

    def break_once(self, mark, after):
        self._breaks[mark.encode()] = after

    @contextlib.asynccontextmanager
    async def listening(self):
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            server.close()

    async def _serve(self, from_gateway, to_gateway):
        from_engine, to_engine = await asyncio.open_connection("127.0.0.1", self._port)
        room = None

        async def send():
            nonlocal room
            while data := await from_gateway.read(1 << 20):
                for mark in [mark for mark in self._breaks if mark in data]:
                    room = self._breaks.pop(mark)
                to_engine.write(data)

        async def answer():
            nonlocal room
            while data := await from_engine.read(1 << 20):
                to_gateway.write(data[:room])
                if room is not None and (room := room - len(data)) < 0:
                    return

        both = [asyncio.create_task(send()), asyncio.create_task(answer())]
        try:
            with contextlib.suppress(asyncio.CancelledError):  # Python 3.11 would log it
                await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in both:
                each.cancel()
            to_engine.close()
            to_gateway.close()
            await asyncio.gather(*both, return_exceptions=True)
