"""Clients that leave or stall at each stage of a request, and the upstreams that they call."""

import contextlib
import json
import socket
import struct
import time

from tests.support.processes import model_block
from tests.support.scripted import SSE_HEAD, chunk, hang, send
from tests.support.wire import CHAT, body_for, connect, request_bytes

PATIENCE = 2  # seconds, of the gateway
LIMITS = "limits {{\n{}}}\n".format(
    "".join(f'{name}_timeout = "{PATIENCE}s"\n' for name in ("read_header", "read", "write"))
)
_DELTA = {"choices": [{"index": 0, "delta": {"content": "x" * 50_000}}]}
_EVENT = chunk(b"data: %b\n\n" % json.dumps(_DELTA).encode())


def _flood(connection):
    connection.sendall(SSE_HEAD)
    while True:
        connection.sendall(_EVENT)
        time.sleep(0.005)


class Rude:
    """The model "flood" streams without end, and "silent" never answers."""

    def __init__(self, lab):
        self.flood, self.silent = lab.scripted(), lab.scripted()
        self.flood.always(_flood)
        self.silent.always(send(hang))
        self.models = model_block("flood", self.flood.url) + model_block("silent", self.silent.url)


def _request(key, model):
    return request_bytes(CHAT, key, body_for(CHAT, "word " * 2000, model, stream=True))


def leaves_in_the_body(gateway, key, dice):
    connect(gateway, _request(key, "flood")[:-100]).close()


def leaves_while_waiting(gateway, key, dice):
    with connect(gateway, _request(key, "silent")):
        time.sleep(dice.uniform(0, 0.1))


def resets_in_the_stream(gateway, key, dice):
    with connect(gateway, _request(key, "flood")) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def stalls_in_the_head(gateway, key, dice):
    _wait_to_be_dropped(connect(gateway, _request(key, "flood")[:30]))


def stalls_in_the_body(gateway, key, dice):
    _wait_to_be_dropped(connect(gateway, _request(key, "flood")[:-100]))


def stops_reading(gateway, key, dice):
    """Never closes first: the gateway must."""
    with connect(gateway, _request(key, "flood"), receive_buffer=4096) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        deadline = time.monotonic() + 30
        with contextlib.suppress(ConnectionError):
            while True:
                assert time.monotonic() < deadline, "the gateway kept a client that does not read"
                time.sleep(0.25)
                connection.send(b"\r\n")  # fails once the other end is gone


def _wait_to_be_dropped(connection):
    with connection, contextlib.suppress(ConnectionError):
        while connection.recv(4096):
            pass


LEAVING = [leaves_in_the_body, leaves_while_waiting, resets_in_the_stream]
STALLING = [stalls_in_the_head, stalls_in_the_body, stops_reading]
