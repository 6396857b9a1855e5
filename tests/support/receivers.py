"""An HTTP server and an SMTP relay on loopback that record what they are sent."""

import email
import email.policy
import json
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme
from aiosmtpd.controller import Controller

from tests.support.processes import free_port


def private_tls(folder, name="127.0.0.1"):
    """A server's context, and the file of the authority that signed its certificate."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    return context, folder / "ca.pem"


@dataclass
class Received:
    method: str
    path: str
    headers: Message
    body: bytes

    def json(self, **options):
        return json.loads(self.body, **options)


def answer(status, body=b"", headers=""):
    head = f"HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {len(body)}\r\n{headers}"
    return lambda out: out.write(f"{head}\r\n".encode() + body)


def endless(start, piece, pause=0.0):
    """An answer that goes on until the client hangs up."""

    def write(out):
        out.write(start)
        while not out.server_closed.wait(pause):
            out.write(piece)

    return write


class HttpReceiver:
    """Gives its answers in order, and repeats the last. An answer writes raw bytes."""

    def __init__(self, *answers, tls=None, port=0):
        self.answers = list(answers) or [answer(204)]
        self.requests = []
        self.closed = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", port), _Handler)
        self._server.receiver = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        receiver = self.server.receiver
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        respond = receiver.answers.pop(0) if len(receiver.answers) > 1 else receiver.answers[0]
        receiver.requests.append(Received(self.command, self.path, self.headers, body))
        self.wfile.server_closed = receiver.closed
        with suppress(OSError):
            respond(self.wfile)

    do_GET = do_POST = do_PATCH = _serve  # noqa: N815


class MailRelay:
    """`replies` maps "DATA" or a recipient to the refusals that it gets first, in order."""

    def __init__(self, replies=None, port=None, **options):
        self.port = port or free_port()
        self.replies = replies or {}
        self.offered = []
        self.letters = []
        self.recipients = []
        self.encrypted = []
        self._controller = Controller(
            self, "127.0.0.1", self.port, server_hostname="relay", ready_timeout=30, **options
        )

    def __enter__(self):
        self._controller.start()
        return self

    def __exit__(self, *_):
        self._controller.stop()

    async def handle_RCPT(self, server, session, envelope, address, options):  # noqa: N802
        if self.replies.get(address):
            return self.replies[address].pop(0)
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):  # noqa: N802
        letter = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.offered.append(letter)
        if self.replies.get("DATA"):
            return self.replies["DATA"].pop(0)
        self.recipients.append(envelope.rcpt_tos)
        self.encrypted.append(server.transport.get_extra_info("ssl_object") is not None)
        self.letters.append(letter)
        return "250 OK"
