"""An upstream on bare sockets that does exactly what a test says, however wrong."""

import contextlib
import json
import socket
import threading
from collections import deque
from dataclasses import dataclass

from tests.support import captures

SSE_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
LAST_CHUNK = b"0\r\n\r\n"


@dataclass
class Seen:
    path: str
    headers: dict
    body: bytes
    connection: int

    def json(self):
        return json.loads(self.body)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def events_of(capture):
    body = captures.load(capture).response.body
    return [event + b"\n\n" for event in body.split(b"\n\n") if event.strip()]


def http_answer(status, body, headers=b"content-type: application/json\r\n"):
    return b"HTTP/1.1 %d X\r\n%bcontent-length: %d\r\n\r\n%b" % (status, headers, len(body), body)


def send(*pieces, close=False):
    """A script. A piece is bytes to send, or a function to call with the socket."""

    def script(connection):
        for piece in pieces:
            piece(connection) if callable(piece) else connection.sendall(piece)
        if close:
            raise ConnectionAbortedError

    return script


def replay(capture):
    """What a real vLLM answered."""
    response = captures.load(capture).response
    if "event-stream" in response.headers.get("content-type", ""):
        return send(SSE_HEAD, *map(chunk, events_of(capture)), LAST_CHUNK)
    return send(http_answer(response.status, response.body))


def hang(connection):
    """Says nothing until the other side closes."""
    while connection.recv(65536):
        pass
    raise ConnectionAbortedError


class ScriptedUpstream:
    def __init__(self, tls=None):
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.open = {}  # by number
        self.reset()
        threading.Thread(target=self._accept, daemon=True).start()

    def reset(self):
        self.seen = []
        self.scripts = deque()
        self.default = replay("chat")
        self.gets = {"/health": http_answer(200, b"")}

    def will(self, *scripts):
        self.scripts.extend(scripts)

    def always(self, script):
        self.default = script

    def close(self):
        for each in (self._listener, *list(self.open.values())):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            for number in range(10**6):
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._serve, args=(connection, number), daemon=True).start()

    def _serve(self, connection, number):
        with contextlib.suppress(OSError):
            if self._tls:
                connection = self._tls.wrap_socket(connection, server_side=True)
            self.open[number] = connection
            with connection, connection.makefile("rb") as reader:
                while line := reader.readline():
                    self._answer(connection, number, line, reader)
        self.open.pop(number, None)

    def _answer(self, connection, number, first_line, reader):
        method, path, _ = first_line.decode().split()
        headers = {}
        while line := reader.readline().strip():
            name, _, value = line.decode().partition(":")
            headers[name.lower()] = value.strip()
        body = reader.read(int(headers.get("content-length", 0)))
        if method == "GET":
            connection.sendall(self.gets.get(path, http_answer(404, b"{}")))
        else:
            self.seen.append(Seen(path, headers, body, number))
            (self.scripts.popleft() if self.scripts else self.default)(connection)
