"""The load client: prepared bytes out on a kept-alive connection, every answer checked."""

import asyncio
import time
from contextlib import asynccontextmanager

import httptools
import msgspec

from .failure import BenchFailure

TIMEOUT_SECONDS = 60
OPENED_PER_SECOND = 2000
BEGUN_PER_SECOND = 5000


class Connection(asyncio.Protocol):
    def __init__(self, target, workload):
        self.reads = 0
        self._target = target
        self._workload = workload
        self._key = None
        self._parser = httptools.HttpResponseParser(self)
        self._finished = None
        self._body = []

    async def call(self):
        """Returns the seconds from the first byte out to the last byte in, without the check."""
        if self._transport.is_closing():
            raise BenchFailure(f"{self._target.name} closed a connection between two requests")
        if (key := self._target.next_key()) != self._key:
            self._key, self._request = key, _request(self._target, self._workload, key)
        self._finished = asyncio.get_running_loop().create_future()
        self._body.clear()
        self._target.requests += 1
        started = time.perf_counter()
        self._transport.write(self._request)
        ended = await self._finished
        self._check(self._parser.get_status_code(), b"".join(self._body))
        return ended - started

    def _check(self, status, payload):
        try:
            correct = status == 200 and self._workload.accepts(payload, self._target.model)
        except (ValueError, LookupError, TypeError):
            correct = False
        if not correct:
            raise BenchFailure(f"{self._target.name} answered wrongly: {status} {payload[-600:]}")

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self.reads += 1
        self._parser.feed_data(data)

    def on_body(self, part):
        self._body.append(part)

    def on_message_complete(self):
        if not self._finished.done():
            self._finished.set_result(time.perf_counter())

    def connection_lost(self, error):
        if self._finished and not self._finished.done():
            problem = f"{self._target.name} broke off an answer: {error or 'connection closed'}"
            self._finished.set_exception(BenchFailure(problem))


@asynccontextmanager
async def connect(target, workload):
    """One time limit covers the connection's whole life, so that no request pays for a timer."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            transport, connection = await loop.create_connection(
                lambda: Connection(target, workload), "127.0.0.1", target.port
            )
            try:
                yield connection
            finally:
                transport.abort()
    except OSError as error:
        raise BenchFailure(f"{target.name} did not answer: {error!r}") from error


@asynccontextmanager
async def connect_with_others(target, workload, number, everyone):
    """The `number`th of many, which all wait at the barrier: a busy server accepts slowly."""
    await asyncio.sleep(number / OPENED_PER_SECOND)
    try:
        async with connect(target, workload) as connection:
            await everyone.wait()
            # A connection is made before it is accepted. Then they begin one after another.
            await asyncio.sleep(0.5 + number / BEGUN_PER_SECOND)
            yield connection
    except asyncio.BrokenBarrierError:
        raise BenchFailure(f"{target.name} did not take every connection") from None
    finally:
        if everyone.n_waiting:
            await everyone.abort()


def _request(target, workload, key):
    body = msgspec.json.encode({"model": target.model} | workload.body)
    head = (
        "POST /v1/chat/completions HTTP/1.1\r\n"
        f"Host: 127.0.0.1:{target.port}\r\n"
        f"Authorization: Bearer {key}\r\n"
        "Accept: application/json\r\n"
        "Content-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body
