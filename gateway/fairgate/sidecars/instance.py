"""One running sidecar process, as its clients see it."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from fairgate.telemetry.traces import current
from fairgate.transport.connection import TransportError
from fairgate.transport.origin import Origin
from fairgate.wire.serving import serving_id

CONNECT_SECONDS = 2.0
MAX_ERROR_BYTES = 64 * 1024

log = logging.getLogger("fairgate")


class SidecarError(Exception):
    """`sent` is false only if the sidecar has certainly not acted on the call.

    `status` and `code` are those of its refusal; without an answer they are 0 and "unavailable".
    """

    def __init__(
        self, message: str, *, sent: bool = True, status: int = 0, code: str = "unavailable"
    ) -> None:
        super().__init__(message)
        self.sent = sent
        self.status = status
        self.code = code


class Instance:
    def __init__(self, url: str, token: str, ca_file: Path | None = None) -> None:
        self.url = url
        self.token = token
        self.healthy = True
        self.in_flight = 0
        self._refused_token: str | None = None
        self._origin = Origin(url, connect_timeout=CONNECT_SECONDS, ca_file=ca_file)
        self._prefix = "".join(url.partition("//")[2].partition("/")[1:]).encode()

    async def request(
        self,
        path: str,
        body: bytes | None,
        on_data: Callable[[bytes], None],
        max_bytes: int,
        *,
        resend: bool = True,
    ) -> None:
        """Returns when a 200 has been passed on whole. Cancelling closes the connection."""
        method = b"GET" if body is None else b"POST"
        head = (
            b"%b %b%b HTTP/1.1\r\nhost: %b\r\nauthorization: Bearer %b\r\n%b"
            b"x-request-id: %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        )
        parts = (method, self._prefix, path.encode(), self._origin.authority, self.token.encode())
        answer = _Answer(on_data, max_bytes)
        traced = current.get().header_lines().encode()
        pieces = [head % (*parts, traced, serving_id().encode(), len(body or b"")), body or b""]
        exchange = self._origin.send(pieces, answer, resend=resend)
        self.in_flight += 1
        try:
            await answer.done
        except TransportError as error:
            self.set_trouble(str(error))
            raise SidecarError(str(error), sent=exchange.sent) from None
        except SidecarError as error:
            if error.status == 401:
                error.sent = False
                if self._refused_token != self.token:
                    self._refused_token = self.token
                    log.error("the sidecar at %s refuses the token in token_file", self.url)
            raise
        finally:
            self.in_flight -= 1
            exchange.abort()

    def set_trouble(self, trouble: str | None) -> None:
        if trouble is not None and self.healthy:
            log.warning("the sidecar at %s is down: %s", self.url, trouble)
        elif trouble is None and not self.healthy:
            log.info("the sidecar at %s answers again", self.url)
        self.healthy = trouble is None

    def close(self) -> None:
        self._origin.close()


class _Detail(msgspec.Struct):
    message: str
    code: str


class _Refusal(msgspec.Struct):
    error: _Detail


class _Answer:
    def __init__(self, on_data: Callable[[bytes], None], max_bytes: int) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._pass_on = on_data
        self._room = max_bytes
        self._status = 0
        self._refusal = bytearray()

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self._status = status
        if status != 200:
            self._pass_on, self._room = self._refusal.extend, MAX_ERROR_BYTES

    def on_data(self, data: bytes) -> None:
        self._room -= len(data)
        if self._room < 0:
            self.on_error(SidecarError("its answer is too large", status=502, code="too_large"))
        elif not self.done.done():
            try:
                self._pass_on(data)
            except Exception as error:  # it belongs to the caller, not to the socket's callback
                self.on_error(error)

    def on_end(self) -> None:
        if self._status != 200:
            try:
                detail = msgspec.json.decode(self._refusal, type=_Refusal).error
            except (ValueError, RecursionError):
                detail = _Detail(f"it answered {self._status}", "bad_answer")
            self.on_error(SidecarError(detail.message, status=self._status, code=detail.code))
        elif not self.done.done():
            self.done.set_result(None)

    def on_error(self, error: Exception) -> None:
        if not self.done.done():
            self.done.set_exception(error)
