"""Connections to Valkey or Redis. Every wait is bounded, and no message holds any part of the URL.

One connection carries many commands at once and keeps their order. That costs far less than a
pool, and lets a command be sent without waiting for it. redis-py connects, with TLS and the login.
Its way of writing and reading would double what a replica spends on a request, so that is here.
"""

import asyncio
import os
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from time import monotonic
from typing import Any

from fairgate.infra.config import schema
from fairgate.infra.config.secrets import SecretError, read_secret
from fairgate.infra.config.valkey_url import Endpoint, parse_url

RETRY_SECONDS = 1.0
# A time-out is counted in looks, so that a process which was itself stalled blames nobody.
_LOOKS = 4
_REFUSED = "the server refused a command: "

Argument = bytes | str | int | float


class ValkeyError(Exception):
    """Valkey is away, too slow, or refused a command. The command may still have run."""


class Misconfigured(ValkeyError):
    """The URL, the login or the certificate is wrong, which waiting will not mend."""


class Connection(asyncio.Protocol):
    """Ends for good at its first fault, which then fails every command."""

    def __init__(self, wire: Any, timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.on_message: Callable[[bytes], None] | None = None  # for a subscription
        self.ended: asyncio.Future[str] = self._loop.create_future()  # and why
        self._unsent: list[bytes] = []
        self._unread = bytearray()
        self._awaited: deque[Callable[[Any], None] | None] = deque()
        self._heard = False
        self._transport = wire._writer.transport
        self._transport.set_protocol(self)
        self._task = asyncio.create_task(self._watch(wire, timeout))

    def send(self, *command: Argument, then: Callable[[Any], None] | None = None) -> None:
        """`then` is called once, with the answer or with a `ValkeyError`."""
        if not self.ended.done():
            if not self._unsent:
                self._loop.call_soon(self._flush)
            self._unsent.append(_pack(command))
            self._awaited.append(then)
        elif then is not None:
            then(ValkeyError(self.ended.result()))

    async def call(self, *command: Argument) -> Any:
        future = self._loop.create_future()
        self.send(
            *command, then=lambda answer: None if future.done() else future.set_result(answer)
        )
        if isinstance(answer := await future, ValkeyError):
            raise answer
        return answer

    def end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)
            self._transport.abort()
            while self._awaited:
                if then := self._awaited.popleft():
                    then(ValkeyError(reason))

    async def close(self) -> None:
        self.end("the connection was closed")
        await asyncio.wait([self._task])

    def data_received(self, data: bytes) -> None:
        self._heard, unread, done = True, self._unread, 0
        unread += data
        while done < len(unread) and not self.ended.done():
            try:
                answer, done = _parse(unread, done)
            except EOFError:
                break
            if self.on_message and isinstance(answer, list) and answer[:1] == [b"message"]:
                self.on_message(answer[2])
            elif then := self._awaited.popleft():
                then(answer)
        del unread[:done]

    def connection_lost(self, exc: Exception | None) -> None:
        self.end("the connection was lost")

    def _flush(self) -> None:
        commands, self._unsent = self._unsent, []
        if not self._transport.is_closing():
            self._transport.write(b"".join(commands))

    async def _watch(self, wire: Any, timeout: float) -> None:
        try:
            silent = 0
            while silent < _LOOKS and not self.ended.done():
                waiting, self._heard = bool(self._awaited), False
                await asyncio.wait([self.ended], timeout=timeout / _LOOKS)
                silent = silent + 1 if waiting and not self._heard else 0
        finally:
            self.end("the server does not answer")
            with suppress(Exception):
                await wire.disconnect(nowait=True)


def _pack(command: tuple[Argument, ...]) -> bytes:
    parts = [each if isinstance(each, bytes) else str(each).encode() for each in command]
    return b"*%d\r\n%b" % (len(parts), b"".join([b"$%d\r\n%b\r\n" % (len(p), p) for p in parts]))


def _parse(data: bytearray, start: int) -> tuple[Any, int]:
    """One value of RESP2, and where it ends. Raises `EOFError` if some of it is still to come."""
    if (end := data.find(b"\r\n", start)) < 0:
        raise EOFError
    kind, text, end = chr(data[start]), data[start + 1 : end], end + 2
    if kind == "+":
        return bytes(text), end
    if kind == "-":
        return ValkeyError(_REFUSED + text[:200].decode(errors="replace")), end
    if (number := int(text)) < 0 or kind == ":":
        return number if kind == ":" else None, end
    if kind == "$":
        if len(data) < end + number + 2:
            raise EOFError
        return bytes(data[end : end + number]), end + number + 2
    items = []
    for _ in range(number):
        item, end = _parse(data, end)
        items.append(item)
    return items, end


class Valkey:
    def __init__(self, settings: schema.Valkey) -> None:
        self.settings = settings
        self.fingerprint = ""  # of the server and the prefix, once the URL has been read
        self._shared: Connection | None = None
        self._connecting = asyncio.Lock()
        self._failure = ("", 0.0)  # why the last attempt failed, and until when that stands

    def key(self, name: str) -> str:
        return f"{self.settings.prefix}:{name}"

    async def call(self, *command: Argument) -> Any:
        """Connects when it must. After an attempt has failed, it fails at once for a second."""
        async with self._connecting:
            if self._shared is None or self._shared.ended.done():
                if monotonic() < self._failure[1]:
                    raise ValkeyError(self._failure[0])
                try:
                    self._shared = await self.connect()
                except ValkeyError as error:
                    self._failure = (str(error), monotonic() + RETRY_SECONDS)
                    raise
        return await self._shared.call(*command)

    async def close(self) -> None:
        if self._shared is not None:
            await self._shared.close()

    async def connect(self) -> Connection:
        """A connection of the caller's own. The URL is read anew, so its password can change."""
        wire = await asyncio.to_thread(self._prepare)
        try:
            async with asyncio.timeout(self.settings.timeout):
                await wire.connect()
        except BaseException as error:
            with suppress(Exception):
                await wire.disconnect(nowait=True)
            if isinstance(error, Exception):
                raise _converted(error) from None
            raise
        return Connection(wire, self.settings.timeout)

    def _prepare(self) -> Any:
        from redis import asyncio as redis  # slow, and most gateways never need it

        ca_file = self.settings.ca_file
        try:
            to: Endpoint = parse_url(read_secret(self.settings.url_file), has_ca_file=bool(ca_file))
        except (SecretError, ValueError) as error:
            raise Misconfigured(str(error)) from None
        where = f"{to.host} {to.port} {to.db} {self.settings.prefix}"
        self.fingerprint = sha256(where.encode()).hexdigest()
        options: dict[str, Any] = {
            **{name: getattr(to, name) for name in ("host", "port", "db", "username", "password")},
            "protocol": 2,
            "socket_timeout": None,
            "socket_keepalive": True,
        }
        if not to.tls:
            return redis.Connection(**options)
        ca_certs = str(ca_file) if ca_file else None
        return redis.SSLConnection(ssl_ca_certs=ca_certs, ssl_check_hostname=True, **options)


def _converted(error: BaseException) -> ValkeyError:
    """Never the library's own text for a connection, which names the host."""
    from redis import exceptions

    if isinstance(error, exceptions.AuthenticationError):
        return Misconfigured("the server refused the user or the password")
    if isinstance(error, exceptions.ResponseError):
        return ValkeyError(_REFUSED + str(error)[:200])
    match error.__context__ if isinstance(error, exceptions.RedisError) else error:
        case TimeoutError():
            return ValkeyError("the server does not answer")
        case socket.gaierror():
            return ValkeyError("the host name does not resolve")
        case ssl.SSLError() as cause:
            # A proxy with no server behind it breaks the handshake off too.
            kind = Misconfigured if isinstance(cause, ssl.SSLCertVerificationError) else ValkeyError
            return kind("the TLS handshake failed")
        case OSError(errno=int(number)):
            return ValkeyError(os.strerror(number).lower())
    if isinstance(error, exceptions.RedisError | OSError):
        return ValkeyError("the connection was lost")
    return ValkeyError(f"the connection failed ({type(error).__name__})")
