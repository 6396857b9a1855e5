"""Reading a request's head: stricter than Sanic, and quicker for the usual inference call."""

import re
from typing import Any

from sanic import Request
from sanic.exceptions import BadRequest
from sanic.http import Http

# `Content-Length : 5` is a length to some proxies and an unknown header to Sanic.
_WELL_FORMED = re.compile(rb"[^\r\n]*+(?:\r\n[-!#$%&'*+.^_`|~0-9A-Za-z]++:[^\r\n]*+)*+")
_LENGTH = re.compile(rb"\r\ncontent-length: *+([0-9]++)(?=\r\n)", re.IGNORECASE)
_MAX_DIGITS = 12


class ClientHttp(Http):
    """A client's calls mostly have one head, but for the length. Sanic reads only the first."""

    __slots__ = ("_usual", "direct_route")

    protocol: Any
    request_body: Any

    def __init__(self, protocol: Any) -> None:
        super().__init__(protocol)  # type: ignore[no-untyped-call]
        # The last head, before and after its length, and what was made of it.
        self._usual: tuple[bytes, bytes, Request] | None = None

    async def http1_request_header(self) -> None:
        if self._usual is not None and self._take_usual_head(*self._usual):
            return
        self._usual = self.direct_route = None
        await super().http1_request_header()  # type: ignore[no-untyped-call]
        self.upgrade_websocket = False  # it would switch Sanic's time-outs off
        request, head = self.request, self.request.head + b"\r\n\r\n"
        if not _WELL_FORMED.fullmatch(request.head):
            raise BadRequest("A header is malformed")
        if request.method == "POST":
            self.direct_route = self.protocol.direct_routes.get(request.raw_url.partition(b"?")[0])
        if self.direct_route and not self.expecting_continue and (length := _LENGTH.search(head)):
            self._usual = head[: length.start(1)], head[length.end(1) :], request

    def _take_usual_head(self, before: bytes, after: bytes, request: Request) -> bool:
        """Leaves the state that Sanic would, except for the length in `request.headers`."""
        buffer, start = self.recv_buffer, len(before)
        end = buffer.find(b"\r", start, start + _MAX_DIGITS)
        if not (end > 0 and buffer.startswith(before) and buffer.startswith(after, end)):
            return False
        if not (digits := buffer[start:end]).isdigit():
            return False
        del buffer[: end + len(after)]
        self.request, request.stream, request.responded = request, self, False
        self.request_body = True
        self.request_bytes = self.request_bytes_left = int(digits)
        self.protocol.state["requests_count"] += 1
        return True
