"""Connections to Valkey or Redis. Every wait is bounded, and no error quotes any part of the URL.

One connection carries many commands at once and keeps their order. That costs far less than a
pool, and lets a command be sent without waiting for its answer. redis-py connects, logs in, and
writes and reads the protocol; this module pairs answers with commands and notices a silent server.
"""

import asyncio
import logging
import os
import socket
import ssl
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from time import monotonic
from typing import TYPE_CHECKING, Any

from fairgate.infra.config import schema
from fairgate.infra.config.secrets import SecretError, read_secret
from fairgate.infra.config.valkey_url import Endpoint, parse_url

if TYPE_CHECKING:
    from redis.asyncio import Connection as RedisConnection

RETRY_SECONDS = 1.0
# A time-out is this many checks in a row without an answer. A single deadline would blame the
# server when this process was the one that stalled.
_SILENT_CHECKS = 4
_LOST = "the connection was lost"

Argument = bytes | str | int | float

log = logging.getLogger("fairgate")


class ValkeyError(Exception):
    """Valkey is away, too slow, or refused a command. The command may still have run."""


class Misconfigured(ValkeyError):
    """The URL, the login or the certificate is wrong, which waiting will not mend."""


class Connection:
    """A pipelined connection. Its first fault ends it for good, and fails every pending command."""

    def __init__(self, redis: "RedisConnection", timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.on_message: Callable[[bytes], None] | None = None  # for a subscription
        self.ended: asyncio.Future[str] = self._loop.create_future()  # with the reason
        self._redis = redis
        self._unsent: list[bytes] = []
        self._has_unsent = asyncio.Event()
        self._pending: deque[Callable[[Any], None] | None] = deque()
        self._answered = False
        self._task = asyncio.create_task(self._run(timeout))

    def send(self, *command: Argument, then: Callable[[Any], None] | None = None) -> None:
        """Queues a command. `then` is called once, with the answer or with a `ValkeyError`."""
        if not self.ended.done():
            self._unsent += self._redis.pack_command(*command)
            self._pending.append(then)
            self._has_unsent.set()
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
        """Fails the pending commands at once. Nothing more is written or delivered."""
        if not self.ended.done():
            self.ended.set_result(reason)
            while self._pending:
                if then := self._pending.popleft():
                    then(ValkeyError(reason))

    async def close(self) -> None:
        self.end("the connection was closed")
        await asyncio.wait([self._task])

    async def _run(self, timeout: float) -> None:
        tasks = [asyncio.create_task(self._write()), asyncio.create_task(self._read())]
        try:
            silent = 0
            while silent < _SILENT_CHECKS and not self.ended.done():
                waiting, self._answered = bool(self._pending), False
                await asyncio.wait([self.ended], timeout=timeout / _SILENT_CHECKS)
                silent = silent + 1 if waiting and not self._answered else 0
        finally:
            for task in tasks:
                task.cancel()
            self.end("the server does not answer")
            await asyncio.wait(tasks)
            with suppress(Exception):
                await self._redis.disconnect(nowait=True)

    async def _write(self) -> None:
        """Sends the commands of each turn of the event loop in one write."""
        with suppress(Exception):
            await self._has_unsent.wait()
            # redis-py would connect again by itself, and hide that commands were lost.
            while self._redis.is_connected and not self.ended.done():
                self._has_unsent.clear()
                commands, self._unsent = self._unsent, []
                await self._redis.send_packed_command(commands, check_health=False)
                await self._has_unsent.wait()
        self.end(_LOST)

    async def _read(self) -> None:
        from redis.exceptions import RedisError, ResponseError

        try:
            while not self.ended.done():
                try:
                    answer = await self._redis.read_response()
                except ResponseError as error:  # it fails only its own command
                    answer = _converted(error)
                if not self.ended.done():
                    self._deliver(answer)
        except RedisError as error:
            self.end(str(_converted(error)) if error.status_code else _LOST)
        except Exception:
            log.exception("an answer from Valkey could not be handled")
            self.end("an answer could not be handled")

    def _deliver(self, answer: Any) -> None:
        self._answered = True
        if self.on_message and isinstance(answer, list) and answer[:1] == [b"message"]:
            self.on_message(answer[2])
        elif then := self._pending.popleft():
            then(answer)


class Valkey:
    """The server that a `valkey` block names."""

    def __init__(self, settings: schema.Valkey) -> None:
        self.settings = settings
        self.fingerprint = ""  # of the server and the prefix, once the URL has been read
        self._shared: Connection | None = None
        self._connecting = asyncio.Lock()
        self._failure = ("", 0.0)  # why the last attempt failed, and until when that stands

    def key(self, name: str) -> str:
        return f"{self.settings.prefix}:{name}"

    async def call(self, *command: Argument) -> Any:
        """Runs a command on a shared connection. A failure to connect stands for a second."""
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
        """Opens a connection for the caller. Reads the URL anew, as its password can change."""
        redis = await asyncio.to_thread(self._prepare)
        try:
            async with asyncio.timeout(self.settings.timeout):
                await redis.connect()  # type: ignore[no-untyped-call]
        except BaseException as error:
            with suppress(Exception):
                await redis.disconnect(nowait=True)
            if isinstance(error, Exception):
                raise _converted(error) from None
            raise
        return Connection(redis, self.settings.timeout)

    def _prepare(self) -> "RedisConnection":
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
    """Turns redis-py's error into ours, leaving out any text that could name the host."""
    from redis import exceptions

    if isinstance(error, exceptions.AuthenticationError):
        return Misconfigured("the server refused the user or the password")
    if isinstance(error, exceptions.ResponseError | exceptions.BusyLoadingError):
        # redis-py takes the codes that it knows, such as OOM, off the text.
        code = f"{error.status_code} " if error.status_code else ""
        text = code + str(error).removeprefix(code)
        return ValkeyError(f"the server refused a command: {text[:200]}")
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
        return ValkeyError(_LOST)
    return ValkeyError(f"the connection failed ({type(error).__name__})")
