"""A vLLM that needs no time to think: `python -m tests.bench.overhead.upstream PORT [FLAG]`.

A receipt leaves at once, whole or as a stream of its words. Streams that are asked to be slow
advance together, one event each per step, as in an engine's decoding loop. Sent back to back, their
events would reach a proxy in one read and look cheap.
"""

import asyncio
import itertools
import re
import sys
import time
from email.utils import formatdate
from http import HTTPStatus

import httptools
import msgspec
import uvloop

from fairgate.admission.scheduler_class import REPORT_PATH, RULES

from . import answers

STEP_SECONDS = 0.01
GATHER_SECONDS = 10
PAGES = {b"/health": b"", b"/v1/models": answers.MODELS}
COMMON_HEADERS = f"date: {formatdate(usegmt=True)}\r\nserver: uvicorn\r\nvary: Origin\r\n".encode()
WHOLE = b"HTTP/1.1 %d %s\r\n%scontent-length: %d\r\ncontent-type: application/json\r\n\r\n%s"
STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\n%scontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n" % COMMON_HEADERS
)


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Chat(msgspec.Struct):
    model: str
    messages: list[msgspec.Raw]
    tools: list[msgspec.Raw] | None = None
    max_tokens: int = 16
    stream: bool = False
    seed: int = 0  # here: how many streams are to begin together
    stream_options: StreamOptions | None = None


def _chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


class Engine:
    def __init__(self):
        self.serials = itertools.count(1)
        self._streams = {}

    def admit(self, transport, events, together):
        if not self._streams:
            self._together, self._patience = together, time.monotonic() + GATHER_SECONDS
            self._schedule()
        self._streams[transport] = events

    def _schedule(self):
        asyncio.get_running_loop().call_later(STEP_SECONDS, self._step)

    def _step(self):
        if len(self._streams) < self._together and time.monotonic() < self._patience:
            return self._schedule()
        self._together = 0
        for transport, events in list(self._streams.items()):
            if transport.is_closing():
                del self._streams[transport]
            elif event := next(events, None):
                transport.write(_chunk(event))
            else:
                transport.write(b"0\r\n\r\n")
                del self._streams[transport]
        if self._streams:
            self._schedule()


class Connection(asyncio.Protocol):
    def __init__(self, engine):
        self._engine = engine
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_message_begin(self):
        self._path, self._body = b"", []

    def on_url(self, part):
        self._path += part

    def on_body(self, part):
        self._body.append(part)

    def on_message_complete(self):
        if self._path == b"/v1/chat/completions":
            self._chat(b"".join(self._body))
        elif self._path in PAGES:
            self._send(HTTPStatus.OK, PAGES[self._path])
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "Not Found")

    def _chat(self, body):
        try:
            chat = msgspec.json.decode(body, type=Chat)
        except msgspec.DecodeError as error:
            self._refuse(HTTPStatus.BAD_REQUEST, str(error))
        else:
            self._answer(chat, next(self._engine.serials))

    def _answer(self, chat, serial):
        options = chat.stream_options or StreamOptions()
        text = answers.receipt(len(chat.messages), len(chat.tools or ()))
        if chat.model != answers.MODEL:
            self._refuse(HTTPStatus.NOT_FOUND, f"The model `{chat.model}` does not exist.")
        elif not chat.stream:
            self._send(HTTPStatus.OK, answers.completion(serial, text))
        elif answers.SLOWLY.encode() in bytes(chat.messages[-1]):
            self._transport.write(STREAM_HEAD)
            events = answers.events(serial, answers.tokens(chat.max_tokens), "length", options)
            self._engine.admit(self._transport, events, chat.seed)
        else:
            events = answers.events(serial, re.findall(r" ?\S+", text), "stop", options)
            self._transport.write(b"".join([STREAM_HEAD, *map(_chunk, events), _chunk(b"")]))

    def _refuse(self, status, message):
        self._send(status, answers.error(status, message))

    def _send(self, status, body):
        reason = status.phrase.encode()
        self._transport.write(WHOLE % (status, reason, COMMON_HEADERS, len(body), body))


async def serve(port):
    engine = Engine()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(engine), "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    if "--scheduler-class" in sys.argv:
        PAGES[REPORT_PATH.encode()] = msgspec.json.encode(
            {"ranks": [{"rules": RULES, "orgs": {}, "counts": True}]}
        )
    uvloop.run(serve(int(sys.argv[1])))
