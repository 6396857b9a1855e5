"""The server that the fakes share. `respond` works without it, for tests that need no socket."""

import base64
import contextlib
import hmac
import json
import secrets
import socket
import threading
from collections import deque
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pydantic import ValidationError

from tests.support.providers.shapes import Refusal
from tests.support.scripted import LAST_CHUNK, Seen, chunk, hang

THOUGHT = "Two cities, so two calls."
PREAMBLE = "Checking."
ARGUMENTS = [{"city": "Paris"}, {"city": "Zürich 😀"}]
ANSWER = "Sunny in both: é你好"
VECTOR = [0.5, -0.25, 1.0]
REASONING_TOKENS = 5
WINDOW, TOO_MANY = 1000, 1234  # the figures of an overflow


@dataclass
class Reply:
    pieces: list[bytes]
    status: int = 200
    headers: dict = field(default_factory=lambda: {"content-type": "application/json"})
    stalls: bool = False

    @property
    def body(self):
        return b"".join(self.pieces)


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def whole(value, status=200):
    return Reply([dumps(value).encode()], status)


def sse(event, named=False):
    name = f"event: {event['type']}\n" if named else ""
    return f"{name}data: {dumps(event)}\n\n".encode()


def streamed(pieces, kind="text/event-stream"):
    return Reply(list(pieces), headers={"content-type": kind})


def thirds(text):
    step = len(text) // 3 + 1
    return [text[start : start + step] for start in range(0, len(text), step)]


class Fake:
    def __init__(self, key="provider-key"):
        self.key = key
        self._secret = secrets.token_bytes(16)
        self.open = set()  # connections
        self.reset()

    def reset(self):
        self.seen = []
        self.calls = None  # (name, arguments) of the calls to make
        self.text = ANSWER
        self.reports = {}  # members that replace those of its usage
        self.tier = None  # the `service_tier` that OpenAI reports
        self._troubles = deque()

    def will(self, trouble, *, times=1, status=500, wait=None, after=0):
        """What goes wrong with the next valid requests.

        "fail" with `status` and a hint to `wait`; "overflow"; or, `after` so many events of a
        stream (before anything of a whole answer): "stall", "cut" or "error".
        """
        self._troubles.extend([(trouble, status, wait, after)] * times)

    def sign(self, text):
        return base64.b64encode(hmac.digest(self._secret, text.encode(), "sha512")).decode()

    def plan_calls(self, names, *, answered):
        if answered or not names:
            return []
        return self.calls or [(names[0], arguments) for arguments in ARGUMENTS]

    def respond(self, path, headers, body=None):
        """A GET if there is no body."""
        try:
            if body is not None:
                self.seen.append(Seen(path, headers, body, 0))
            self.authenticate(headers)
            if body is None:
                return self.get(path.partition("?")[0])
            reply = self.post(path, headers, json.loads(body))
        except Refusal as refusal:
            return self.error(refusal.status, str(refusal))
        return self._troubled(reply, *self._troubles.popleft()) if self._troubles else reply

    def _troubled(self, reply, trouble, status, wait, after):
        if trouble == "fail":
            return self.error(status, "It went wrong inside.", wait)
        if trouble == "overflow":
            return self.overflow()
        reply.pieces = reply.pieces[: after if len(reply.pieces) > 1 else 0]
        reply.pieces += {"stall": [], "cut": [], "error": [self.stream_error()]}[trouble]
        reply.stalls = trouble == "stall"
        return reply

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket.listen(1024)
        self._server.fake = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        for connection in list(self.open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.server_close()


@contextlib.contextmanager
def refusing_invalid():
    try:
        yield
    except ValidationError as error:
        raise Refusal(f"Invalid JSON payload received. {error}") from None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.fake.open.add(self.connection)
        with contextlib.suppress(OSError):
            super().handle()
        self.server.fake.open.discard(self.connection)

    def do_GET(self):
        self._answer(None)

    def do_POST(self):
        self._answer(self.rfile.read(int(self.headers["content-length"])))

    def _answer(self, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.fake.respond(self.path, headers, body)
        if reply.pieces or not reply.stalls:
            self.send_response(reply.status)
            for name, value in (reply.headers | {"transfer-encoding": "chunked"}).items():
                self.send_header(name, value)
            self.end_headers()
        for piece in reply.pieces:
            self.wfile.write(chunk(piece))
        if reply.stalls:
            hang(self.connection)
        self.wfile.write(LAST_CHUNK)

    def log_message(self, *_):
        pass
