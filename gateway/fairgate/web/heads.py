"""Reading a request's head: stricter than Sanic, and quicker for the usual inference call."""

import re
from typing import Any

from sanic import Request
from sanic.exceptions import BadRequest
from sanic.http import Http

_NAME = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]++"
# `Content-Length : 5` is a length to some proxies and an unknown header to Sanic.
_WELL_FORMED = re.compile(rb"[^\r\n]*+(?:\r\n%b:[^\r\n]*+)*+" % _NAME)
_PLAIN = re.compile(
    rb"POST ((/[/\w]*+)(?:\?[\w=&]*+)?) HTTP/1\.1((?:\r\n%b:[ -~]*+)++)\r\n\r\n" % _NAME
)
_FIELD = re.compile(r"\n([^:]++): *+([^\r]*+)")


class ClientHttp(Http):
    __slots__ = ("direct_route",)

    protocol: Any
    request_body: Any

    async def http1_request_header(self) -> None:
        if self._take_plain_head():
            return
        self.direct_route = None
        await super().http1_request_header()  # type: ignore[no-untyped-call]
        self.upgrade_websocket = False  # it would switch Sanic's time-outs off
        request = self.request
        if not _WELL_FORMED.fullmatch(request.head):
            raise BadRequest("A header is malformed")
        if request.method == "POST":
            self.direct_route = self.protocol.direct_routes.get(request.raw_url.partition(b"?")[0])

    def _take_plain_head(self) -> bool:
        """A whole head in ASCII, for a direct route, with one length and no other framing.

        It leaves the state that Sanic would. Anything else is left untouched for Sanic.
        """
        protocol, buffer = self.protocol, self.recv_buffer
        if (head := _PLAIN.match(buffer, 0, self.HEADER_MAX_SIZE)) is None:
            return False
        url, path, lines = head.groups()
        if (route := protocol.direct_routes.get(path)) is None:
            return False
        fields: Any = _FIELD.findall(lines.decode())
        request = Request(url, fields, "1.1", "POST", protocol.transport, protocol.app)
        headers = request.headers
        length = ",".join(headers.getall("content-length", ()))
        if not length.isdigit() or len(length) > 18:
            return False
        if "transfer-encoding" in headers or "expect" in headers:
            return False
        if ",".join(headers.getall("connection", ())).lower() not in ("", "keep-alive"):
            return False
        del buffer[: head.end()]
        self.direct_route, self.request, request.stream = route, request, self
        self.request_body = True
        self.request_bytes = self.request_bytes_left = int(length)
        protocol.state["requests_count"] += 1
        return True
