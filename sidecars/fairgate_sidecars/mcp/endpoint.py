"""One HTTP exchange with a tool server, as a series of JSON-RPC messages.

The SDK's own client is not used here. It follows redirects, reads a JSON answer of any size, and
may send a call again by itself.
"""

import asyncio
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlsplit

from fairgate.infra.config.schema.services import McpServer
from fairgate.infra.transport.connection import TransportError
from fairgate.infra.transport.origin import Origin
from fairgate.wire.contracts.mcp import Object
from fairgate.wire.errors import ApiError
from fairgate.wire.json import decode_request, encode
from fairgate.wire.sse import EventSplitter

_BOM = b"\xef\xbb\xbf"
_EVENT_ID = re.compile(rb"^id: ?([ -~]{1,1024})$", re.MULTILINE)
_RETRY = re.compile(rb"^retry: ?([0-9]{1,9})$", re.MULTILINE)


class Unavailable(Exception):
    """The server gave no answer. The text completes "The tool server failed: ..."."""


class Malformed(Exception):
    """Its answer breaks the protocol or a limit."""


class Allowance:
    """The bytes that are left for an answer, over all its pages and resumed streams."""

    def __init__(self, limit: int) -> None:
        self.limit = self.left = limit


class Response:
    """It is read as fast as it comes: the allowance bounds what can pile up."""

    def __init__(self, allowance: Allowance) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.broken: TransportError | None = None
        self._allowance = allowance
        self._body = bytearray()
        self._splitter: EventSplitter | None = None
        self._arrived: asyncio.Queue[bytes | Malformed | None] = asyncio.Queue()
        self._batch: list[Object] = []

    async def next(self) -> Object | None:
        """None at the end, which may have been a break."""
        while not self._batch:
            data = await self._arrived.get()
            if isinstance(data, Malformed):
                raise data
            if data is None:
                return None
            try:
                self._batch = _messages(data)[::-1]
            except Malformed:
                if self.status == 200:  # an error page need not be JSON
                    raise
        return self._batch.pop()

    def resumption(self) -> tuple[str, float] | None:
        """The last whole event's id, and how many seconds the server wants us to wait."""
        if self._splitter is None:
            return None
        text = bytes(self._body).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        ids, waits = _EVENT_ID.findall(text.rpartition(b"\n\n")[0]), _RETRY.findall(text)
        return (ids[-1].decode(), int(waits[-1]) / 1000 if waits else 0) if ids else None

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status, self.headers = status, headers
        if headers.get(b"content-type", b"").lower().startswith(b"text/event-stream"):
            self._splitter = EventSplitter(self._allowance.limit)

    def on_data(self, data: bytes) -> None:
        self._allowance.left -= len(data)
        if self._allowance.left < 0:
            too_large = Malformed(f"its answer exceeds {self._allowance.limit} bytes")
            return self._arrived.put_nowait(too_large)
        data = data if self._body else data.removeprefix(_BOM)
        self._body += data
        for name, event in self._splitter.feed(data) if self._splitter else ():
            if name in (b"", b"message"):
                self._arrived.put_nowait(event)

    def on_end(self) -> None:
        if self._splitter is None and self._body:
            self._arrived.put_nowait(bytes(self._body))
        self._arrived.put_nowait(None)

    def on_error(self, error: TransportError) -> None:
        self.broken = error
        self._arrived.put_nowait(None)


class Endpoint:
    """Reaches the configured URL and nothing else: no redirect, proxy or cookie."""

    def __init__(self, settings: McpServer, connect_timeout: float) -> None:
        self.token: str | None = None
        self._path = urlsplit(settings.url).path or "/"
        self._origin = Origin(
            settings.url, connect_timeout=connect_timeout, ca_file=settings.ca_file
        )

    @contextmanager
    def send(
        self, method: str, headers: Mapping[str, str], message: Object | None, allowance: Allowance
    ) -> Iterator[Response]:
        """Leaving by an exception closes the connection. Header values must be printable ASCII."""
        body = b"" if message is None else encode(message)
        lines = {
            "host": self._origin.authority.decode(),
            "user-agent": "fairgate",
            "accept": "application/json, text/event-stream",
            "accept-encoding": "identity",
            **({"content-type": "application/json", "content-length": len(body)} if body else {}),
            **({"authorization": f"Bearer {self.token}"} if self.token else {}),
            **headers,
        }
        head = "".join(f"{name}: {value}\r\n" for name, value in lines.items())
        response = Response(allowance)
        pieces = [f"{method} {self._path} HTTP/1.1\r\n{head}\r\n".encode(), body]
        # A server that dies of a call looks just like a kept connection that had gone stale.
        exchange = self._origin.send(pieces, response, resend=False)
        try:
            yield response
        except BaseException:
            exchange.abort()
            raise
        exchange.finish()

    def close(self) -> None:
        self._origin.close()


def _messages(data: bytes) -> list[Object]:
    """2025-03-26 lets a server answer in batches."""
    wrapped = b'{"":%b}' % data
    try:
        try:
            value = decode_request(wrapped)[""]
        except ApiError:
            if rb"\ud" not in data.lower():
                raise
            # JavaScript servers cut strings in the middle of an emoji.
            mended = json.dumps(json.loads(wrapped), ensure_ascii=False).encode(errors="replace")
            value = decode_request(mended)[""]
    except (ApiError, ValueError, RecursionError):
        raise Malformed("its answer is not acceptable JSON") from None
    messages = value if isinstance(value, list) else [value]
    if not all(isinstance(each, dict) and each.get("jsonrpc") == "2.0" for each in messages):
        raise Malformed("its answer is not JSON-RPC")
    return messages
