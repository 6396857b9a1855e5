"""An origin as an httpx transport, for calls that would rather await than be called back."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

import httpx

from fairgate.infra.transport.connection import TransportError
from fairgate.infra.transport.origin import Origin
from fairgate.infra.transport.proxied import ProxiedOrigin


class Transport(httpx.AsyncBaseTransport):
    """Sends every request to one origin. Callers bound the wait with `asyncio.timeout`."""

    def __init__(self, origin: Origin | ProxiedOrigin) -> None:
        self._origin = origin

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        body = await request.aread()
        lines = [b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
        for name, value in request.headers.raw:
            if name.lower() not in (b"content-length", b"transfer-encoding"):
                lines.append(b"%b: %b" % (name, value))
        if any(b"\r" in line or b"\n" in line for line in lines):
            raise httpx.LocalProtocolError("a header holds a line break")
        if body or request.method != "GET":
            lines.append(b"content-length: %d" % len(body))
        answer = _Answer(self._origin, [b"\r\n".join(lines) + b"\r\n\r\n", body])
        try:
            status, headers = await answer.head()
        except BaseException:
            await answer.aclose()
            raise
        return httpx.Response(status, headers=list(headers.items()), stream=answer)

    async def aclose(self) -> None:
        self._origin.close()


class _Answer(httpx.AsyncByteStream):
    def __init__(self, origin: Origin | ProxiedOrigin, pieces: list[bytes]) -> None:
        self._head: tuple[int, dict[bytes, bytes]] | None = None
        self._chunks: deque[bytes] = deque()
        self._ended = False
        self._error: TransportError | None = None
        self._news = asyncio.Event()
        self._exchange = origin.send(pieces, self)

    async def head(self) -> tuple[int, dict[bytes, bytes]]:
        while self._head is None:
            await self._wait()
        return self._head

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while self._chunks or not self._ended:
            if self._chunks:
                yield self._chunks.popleft()
            else:
                await self._wait()

    async def aclose(self) -> None:
        self._exchange.abort()

    async def _wait(self) -> None:
        if self._error is not None:
            raise httpx.TransportError(str(self._error))
        self._exchange.resume()
        self._news.clear()
        await self._news.wait()

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._head = status, headers
        self._news.set()

    def on_data(self, data: bytes) -> None:
        if self._chunks:
            self._exchange.pause()  # the reader is behind
        self._chunks.append(data)
        self._news.set()

    def on_end(self) -> None:
        self._ended = True
        self._news.set()

    def on_error(self, error: TransportError) -> None:
        self._error = error
        self._news.set()


async def read_bounded(response: httpx.Response, limit: int, too_large: Exception) -> bytes:
    """Reads a body up to a limit, without decompressing it, and closes the response."""
    body = bytearray()
    try:
        async for chunk in response.aiter_raw():
            body += chunk
            if len(body) > limit:
                raise too_large
    finally:
        await response.aclose()
    return bytes(body)


async def fetch(transport: Transport, request: httpx.Request, limit: int) -> tuple[int, bytes]:
    """Returns the status and body of a small answer."""
    response = await transport.handle_async_request(request)
    too_large = httpx.TransportError(f"its answer exceeds {limit} bytes")
    return response.status_code, await read_bounded(response, limit, too_large)
