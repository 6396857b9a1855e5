"""The processes that search texts: a warm parent, and the workers that it forks.

The parent's standard input is a socket, on which it is sent one end of a socket pair for each
worker. When that closes, however the sidecar ended, it takes all the workers along.
"""

import gc
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from fairgate.infra.config.schema.guardrails import Guardrail
from fairgate.wire.contracts.guardrails import Findings, Text
from fairgate_sidecars.guardrails.finders import find
from fairgate_sidecars.guardrails.judges.patterns import families_in

NUMBER = struct.Struct("!Q")  # a message's length, and a new worker's process id

_SAMPLE = "Write to zoé@example.org, 192.0.2.1, +33 6 12 34 56 78 or 020 7946 0018, key=value."


class Search(Struct, tag=True):
    guardrails: list[Guardrail]
    texts: list[Text]


class Screen(Struct, tag=True):
    texts: list[str]


Job = Search | Screen

encode = msgspec.msgpack.Encoder(enc_hook=str).encode
_decode = msgspec.msgpack.Decoder(Job, dec_hook=lambda _, text: Path(text)).decode


def framed(message: bytes) -> bytes:
    return NUMBER.pack(len(message)) + message


def perform(job: Job) -> bytes:
    if isinstance(job, Screen):
        return msgspec.json.encode([families_in(text) for text in job.texts])
    return msgspec.json.encode(Findings([find(job.guardrails, text) for text in job.texts]))


def _next_job(stream: BinaryIO) -> Job | None:
    head = stream.read(NUMBER.size)
    return _decode(stream.read(NUMBER.unpack(head)[0])) if head else None


def _work(line: socket.socket) -> None:
    line.setblocking(True)
    line.sendall(NUMBER.pack(os.getpid()))
    with line.makefile("rb") as stream:
        while job := _next_job(stream):
            line.sendall(framed(perform(job)))


def _fork_worker(control: socket.socket, line: socket.socket) -> None:
    if os.fork():
        return
    try:
        control.close()
        _work(line)
    except ConnectionError:
        pass
    except Exception as error:  # its message might quote the text
        print(f"a guardrails worker failed with {type(error).__name__}", file=sys.stderr)
    finally:
        os._exit(0)


def _warm_up(control: socket.socket) -> None:
    with control.makefile("rb") as stream:
        job = _next_job(stream)
    if isinstance(job, Search):
        perform(Search(job.guardrails, [Text(_SAMPLE), Text(_SAMPLE, growing=True)]))
    perform(Screen([_SAMPLE]))
    gc.freeze()  # or each worker's collector would copy all the parent's pages


def main() -> None:
    control = socket.socket(fileno=0)
    try:
        _warm_up(control)
    except ValueError as error:
        return control.sendall(framed(str(error).encode(errors="replace")))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        control.sendall(framed(b""))
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            # If no process can be had, the closed line says so.
            with socket.socket(fileno=descriptors[0]) as line, suppress(OSError):
                _fork_worker(control, line)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
