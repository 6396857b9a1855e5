"""Runs searches in the processes of `worker`, where a deadline can stop them."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from time import monotonic

from fairgate.infra.config.schema.guardrails import Guardrail
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.wire.errors import ApiError
from fairgate_sidecars.guardrails import worker
from fairgate_sidecars.guardrails.worker import NUMBER, FindJob, Job, encode, framed

MAX_WAITING = 4096  # for each tenant
MAX_CORES = 16
SPARE_WORKERS = 2
IDLE_SECONDS = 60.0
MAINTAIN_SECONDS = 0.5
# Most searches that lose their caller end sooner than a new worker could be made.
GRACE_SECONDS = 0.05

log = logging.getLogger("fairgate")

# A process with threads cannot be forked safely, and one search should take one core.
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "BLIS")}


class Worker:
    """The sidecar's handle on one worker process, which does one job at a time."""

    def __init__(
        self,
        server: "ForkServer",
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        pid: int,
    ) -> None:
        self.server = server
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


class ForkServer:
    """A process with the detectors loaded, from which a worker is forked in milliseconds."""

    def __init__(self, process: asyncio.subprocess.Process, control: socket.socket) -> None:
        self._process, self._control = process, control

    @classmethod
    async def start(cls, guardrails: Sequence[Guardrail]) -> "ForkServer":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", worker.__name__),
                stdin=theirs.fileno(),
                env=os.environ | _ONE_THREAD,
                start_new_session=True,
            )
        server = cls(process, ours)
        try:
            await server._warm_up(guardrails)
        except BaseException:
            await server.stop()
            raise
        return server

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
            writer.write(framed(encode(FindJob(list(guardrails), []))))
            problem = (await _read_message(reader)).decode()
        except (EOFError, OSError):
            problem = "its detection process ended while loading"
        finally:
            writer.close()
        if problem:
            raise ValueError(problem)


async def _read_message(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(*NUMBER.unpack(await reader.readexactly(NUMBER.size)))


class TenantQueue:
    """Decides whose search runs next.

    Searches cannot be paused, so fairness is in the admission: half of the workers are only for
    tenants that have none, and the system shares the cores between those that run.
    """

    def __init__(self, cores: int) -> None:
        self._per_tenant = max(2, cores)
        self._limit = max(16, 2 * cores)
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        queue = self._waiting.setdefault(tenant, deque())
        if len(queue) >= MAX_WAITING:
            raise ApiError(503, "overloaded", "Too many of this tenant's checks are waiting.")
        waiter = asyncio.get_running_loop().create_future()
        queue.append(waiter)
        self._admit()
        try:
            await waiter
            yield
        finally:
            if not waiter.cancelled():
                self._running -= Counter((tenant,))
            elif waiter in queue:
                queue.remove(waiter)
                if not queue:
                    del self._waiting[tenant]
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            # Of equals, the first: a tenant that was served goes to the back.
            tenant = min(self._waiting, key=self._running.__getitem__)
            own, busy = self._running[tenant], self._running.total()
            if own >= self._per_tenant or busy >= (self._limit // 2 if own else self._limit):
                return
            queue = self._waiting.pop(tenant)
            if not (waiter := queue.popleft()).cancelled():
                self._running[tenant] += 1
                waiter.set_result(None)
            if queue:
                self._waiting[tenant] = queue


class Pool:
    """Keeps the workers: forks them on demand, and replaces them when the guardrails change."""

    def __init__(self, metrics: Metrics) -> None:
        self._queue = TenantQueue(min(_cores(), MAX_CORES))
        self._guardrails: Sequence[Guardrail] = ()
        self._server: ForkServer | None = None
        self._retired: list[ForkServer] = []  # these stay until their workers have finished
        self._idle: dict[Worker, float] = {}  # oldest first
        self._busy: dict[asyncio.Task[bytes], Worker] = {}
        self._changing = asyncio.Lock()
        self._lost = metrics.counter("guardrail_workers_lost_total", "Workers cut off.", "reason")
        metrics.sampled(
            "guardrail_searches",
            "Searches in hand.",
            "state",
            lambda: [(("running",), len(self._busy)), (("waiting",), self._queue.waiting)],
        )

    async def configure(self, guardrails: Sequence[Guardrail]) -> None:
        """Loads these guardrails. If that fails, it raises ValueError and changes nothing."""
        async with self._changing:
            if self._server is None or guardrails != self._guardrails:
                await self._replace_server(guardrails)

    async def run(self, job: Job, tenant: str) -> bytes:
        """Runs a job and returns its answer as JSON. Cancelling this stops the search."""
        async with self._queue.turn(tenant):
            try:
                worker = await self._take()
                task = asyncio.create_task(worker.perform(encode(job)))
                self._busy[task] = worker
                task.add_done_callback(self._release)
                try:
                    return await asyncio.shield(task)
                except asyncio.CancelledError:
                    asyncio.get_running_loop().call_later(GRACE_SECONDS, task.cancel)
                    raise
            except (OSError, EOFError):
                raise ApiError(503, "search_failed", "The search ended unfinished.") from None

    async def maintain(self) -> None:
        """Ends workers and fork servers that are no longer needed, and restarts a dead server."""
        while True:
            await asyncio.sleep(MAINTAIN_SECONDS)
            for idle, since in list(self._idle.items())[:-SPARE_WORKERS]:
                if monotonic() - since > IDLE_SECONDS:
                    del self._idle[idle]
                    idle.kill()
            async with self._changing:
                for server in set(self._retired) - {each.server for each in self._busy.values()}:
                    self._retired.remove(server)
                    await server.stop()
                if self._server is not None and not self._server.alive:
                    try:
                        await self._replace_server(self._guardrails)
                    except (OSError, ValueError) as error:
                        log.error("the guardrails sidecar cannot search: %s", error)

    async def close(self) -> None:
        for task in self._busy:
            task.cancel()
        await asyncio.gather(*self._busy, return_exceptions=True)
        self._kill_idle()
        for server in filter(None, (*self._retired, self._server)):
            await server.stop()

    async def _replace_server(self, guardrails: Sequence[Guardrail]) -> None:
        server = await ForkServer.start(guardrails)
        if self._server is not None:
            self._retired.append(self._server)
        self._server, self._guardrails = server, guardrails
        self._kill_idle()
        with suppress(OSError, EOFError):  # it only spares the first search a wait
            self._idle[await server.fork()] = monotonic()

    async def _take(self) -> Worker:
        while self._idle:
            worker, _ = self._idle.popitem()
            if worker.alive:
                return worker
            worker.kill()
        assert self._server is not None
        return await self._server.fork()

    def _release(self, task: asyncio.Task[bytes]) -> None:
        worker = self._busy.pop(task)
        if task.cancelled() or task.exception():
            self._lost[("stopped" if task.cancelled() else "died",)] += 1
            worker.kill()
        elif worker.server is self._server:
            self._idle[worker] = monotonic()
        else:
            worker.kill()

    def _kill_idle(self) -> None:
        while self._idle:
            self._idle.popitem()[0].kill()


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
