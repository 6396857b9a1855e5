"""The sidecar's handles on the processes of `worker`."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress

from fairgate.config.schema.guardrails import Guardrail
from fairgate_sidecars.guardrails import worker
from fairgate_sidecars.guardrails.worker import NUMBER, Search, encode, framed

# A process with threads cannot be forked safely, and one search should take one core.
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "BLIS")}


class Worker:
    def __init__(
        self, parent: "Parent", reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pid: int
    ) -> None:
        self.parent = parent
        self._reader, self._writer, self._pid = reader, writer, pid

    @property
    def alive(self) -> bool:
        return not (self._reader.at_eof() or self._reader.exception() or self._writer.is_closing())

    async def perform(self, job: bytes) -> bytes:
        if not self.alive:
            raise ConnectionResetError
        self._writer.writelines((NUMBER.pack(len(job)), job))
        return await _read_message(self._reader)

    def kill(self) -> None:
        if self.alive:  # or the number may be another process's by now
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._writer.transport.abort()


class Parent:
    """Has loaded what the guardrails need, so that a new worker is ready in milliseconds."""

    def __init__(self, process: asyncio.subprocess.Process, control: socket.socket) -> None:
        self._process, self._control = process, control

    @classmethod
    async def start(cls, guardrails: Sequence[Guardrail]) -> "Parent":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", worker.__name__),
                stdin=theirs.fileno(),
                env=os.environ | _ONE_THREAD,
                start_new_session=True,
            )
        parent = cls(process, ours)
        try:
            await parent._warm_up(guardrails)
        except BaseException:
            await parent.stop()
            raise
        return parent

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    async def fork(self) -> Worker:
        ours, theirs = socket.socketpair()
        with theirs, ours:
            socket.send_fds(self._control, [b"w"], [theirs.fileno()])
            reader, writer = await asyncio.open_unix_connection(sock=ours.dup(), limit=1 << 20)
        try:
            return Worker(
                self, reader, writer, *NUMBER.unpack(await reader.readexactly(NUMBER.size))
            )
        except BaseException:
            writer.transport.abort()
            raise

    async def stop(self) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._control.close()
        await self._process.wait()

    async def _warm_up(self, guardrails: Sequence[Guardrail]) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=self._control.dup())
        try:
            writer.write(framed(encode(Search(list(guardrails), []))))
            problem = (await _read_message(reader)).decode()
        except (EOFError, OSError):
            problem = "its detection process ended while loading"
        finally:
            writer.close()
        if problem:
            raise ValueError(problem)


async def _read_message(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(*NUMBER.unpack(await reader.readexactly(NUMBER.size)))
