"""`serve --workers N`: replicas that are forked from one process and accept on its socket.

The supervisor starts, restarts and signals them. Any worker answers `/metrics` for all.
"""

import asyncio
import logging
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep

import msgspec

from fairgate.infra.config.schema import Config
from fairgate.infra.config.secrets import forget_cached_secrets
from fairgate.infra.telemetry.logs import configure_logging
from fairgate.infra.telemetry.metrics import Family, Metrics, combine, render
from fairgate.server.listeners import Listeners
from fairgate.server.live import keep_what_is_fixed

POLL_SECONDS = 0.05
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 30.0
ANSWER_SECONDS = 2.0  # for another worker's metrics

_decode = msgspec.msgpack.Decoder(list[Family]).decode
log = logging.getLogger("fairgate")


@dataclass(frozen=True)
class Worker:
    """What a forked worker gets from its supervisor."""

    number: int
    count: int
    listener: Listeners
    folder: Path  # where the workers find each other's metrics
    lifeline: int  # a pipe that closes when the supervisor stops, or dies
    readiness: int  # a pipe to which it writes a byte once it serves

    async def serve_until(self, stop: asyncio.Event) -> None:
        """Says that it is ready, and returns when it is signalled or its lifeline ends."""
        loop, cut = asyncio.get_running_loop(), asyncio.Event()
        with suppress(OSError):
            os.write(self.readiness, b".")
        loop.add_reader(self.lifeline, cut.set)
        waits = [asyncio.create_task(event.wait()) for event in (stop, cut)]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            loop.remove_reader(self.lifeline)
            for wait in waits:
                wait.cancel()


class Supervisor:
    """Forks the workers, restarts those that end, and passes signals on to them."""

    def __init__(
        self,
        config: Config,
        count: int,
        load_again: Callable[[], Config],
        work: Callable[[Config, Worker], int],
    ) -> None:
        """`work` runs in each worker, and returns its exit status."""
        self._config = config
        self._count = count
        self._load_again = load_again
        self._work = work
        self._listener = Listeners(config)
        self._lifeline, self._readiness = os.pipe(), os.pipe()
        self._signals: list[int] = []
        self._running: dict[int, tuple[int, float]] = {}  # by process: its number and its start
        self.failed_at_stop = 0  # workers that ended with an error once told to stop
        self._pauses = dict.fromkeys(range(count), FIRST_PAUSE)

    def run(self, announce: Callable[[str], None]) -> bool:
        """Supervises until it is signalled to stop. Returns False if a worker could not start."""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda number, _: self._signals.append(number))
        os.set_blocking(self._readiness[0], False)
        self._folder = Path(tempfile.mkdtemp(prefix="fairgate-"))
        try:
            return self._serve(announce)
        finally:
            self._stop()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _serve(self, announce: Callable[[str], None]) -> bool:
        # One goes first, so that a fault of the configuration is told once.
        due, ready = {0: 0.0}, 0
        while True:
            while self._signals:
                if self._signals.pop(0) != signal.SIGHUP:
                    return True
                self._reload()
            for number in [number for number, when in due.items() if when <= monotonic()]:
                del due[number]
                self._fork(number)
            with suppress(BlockingIOError):
                before, ready = ready, ready + len(os.read(self._readiness[0], 4096))
                if not before:
                    due |= dict.fromkeys(range(1, self._count), 0.0)
                if before < self._count <= ready:
                    announce(self._listener.url)
            for number, lived, status in self._reap():
                if ready < self._count:
                    return False
                pause = FIRST_PAUSE if lived > LONGEST_PAUSE else self._pauses[number]
                log.warning("worker %d ended (%d); starting it in %g s", number, status, pause)
                due[number] = monotonic() + pause
                self._pauses[number] = min(2 * pause, LONGEST_PAUSE)
            sleep(POLL_SECONDS)

    def _reload(self) -> None:
        self._pass_on(signal.SIGHUP)
        # For the workers that are yet to be started. The running ones report any fault.
        with suppress(Exception):
            forget_cached_secrets()
            self._config, _ = keep_what_is_fixed(self._config, self._load_again())
            self._listener.renew(self._config.tls)
            configure_logging(self._config.log)

    def _stop(self) -> None:
        # Not a signal: Ctrl-C reaches the workers too, and a second would end their drain.
        os.close(self._lifeline[1])
        asyncio.run(self._listener.close())
        while self._running:
            if {signal.SIGTERM, signal.SIGINT}.intersection(self._signals):
                self._signals.clear()
                self._pass_on(signal.SIGINT)
                self._pass_on(signal.SIGTERM)
            self.failed_at_stop += sum(status > 0 for _, _, status in self._reap())
            sleep(POLL_SECONDS)

    def _pass_on(self, number: int) -> None:
        for process in self._running:
            os.kill(process, number)

    def _reap(self) -> list[tuple[int, float, int]]:
        """Returns the number, lifetime and exit status of each worker that has ended."""
        ended = []
        # Any child: as a container's first process, it also inherits a dead worker's sidecars.
        while self._running and (child := os.waitpid(-1, os.WNOHANG))[0]:
            if worker := self._running.pop(child[0], None):
                ended.append(
                    (worker[0], monotonic() - worker[1], os.waitstatus_to_exitcode(child[1]))
                )
        return ended

    def _fork(self, number: int) -> None:
        sys.stdout.flush()
        supervisor = os.getpid()
        if process := os.fork():
            self._running[process] = (number, monotonic())
            log.info("worker %d runs as process %d", number, process)
            return
        status = 1
        try:
            os.close(self._lifeline[1])
            os.close(self._readiness[0])
            pipes = (self._lifeline[0], self._readiness[1])
            worker = Worker(number, self._count, self._listener, self._folder, *pipes)
            status = self._work(self._config, worker)
        except Exception:
            log.exception("worker %d has failed", number)
        finally:
            if os.getppid() != supervisor:
                shutil.rmtree(self._folder, ignore_errors=True)
            os._exit(status)  # never back into the supervisor's code


class WorkerMetrics:
    """One `/metrics` for all workers: whichever is asked collects from the others.

    A worker saves the counts that it reports, and its successor adds them to its own. So no counter
    ever falls, which Prometheus would take for a restart of them all.
    """

    def __init__(self, metrics: Metrics, worker: Worker) -> None:
        self._metrics = metrics
        self._worker = worker
        self._inherited = self._saved(worker.number)

    async def start(self, stack: AsyncExitStack) -> None:
        path = self._worker.folder / f"{self._worker.number}.sock"
        path.unlink(missing_ok=True)
        stack.callback((await asyncio.start_unix_server(self._answer, path)).close)

    async def render(self) -> bytes:
        others = (each for each in range(self._worker.count) if each != self._worker.number)
        return render(combine(*await asyncio.gather(*map(self._ask, others)), self._own()))

    def _own(self) -> list[Family]:
        families = combine(self._metrics.snapshot(), self._inherited)
        draft = self._worker.folder / f"{self._worker.number}.draft"
        with suppress(OSError):
            draft.write_bytes(msgspec.msgpack.encode([f for f in families if f.kind != "gauge"]))
            draft.replace(draft.with_suffix(".counts"))
        return families

    def _saved(self, number: int) -> list[Family]:
        try:
            return _decode((self._worker.folder / f"{number}.counts").read_bytes())
        except OSError:
            return []

    def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(msgspec.msgpack.encode(self._own()))
        writer.close()

    async def _ask(self, number: int) -> list[Family]:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                path = self._worker.folder / f"{number}.sock"
                reader, writer = await asyncio.open_unix_connection(path)
                try:
                    return _decode(await reader.read())
                finally:
                    writer.close()
        except (OSError, msgspec.DecodeError):
            return self._saved(number)
