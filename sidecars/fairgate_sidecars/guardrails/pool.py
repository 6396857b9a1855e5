"""Runs searches in worker processes, which is where a deadline can stop them."""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from fairgate.config.schema.guardrails import Guardrail
from fairgate.telemetry.metrics import Metrics
from fairgate.wire.errors import ApiError
from fairgate_sidecars.guardrails.processes import Parent, Worker
from fairgate_sidecars.guardrails.turns import Turns
from fairgate_sidecars.guardrails.worker import Job, encode

MAX_CORES = 16
SPARE_WORKERS = 2
IDLE_SECONDS = 60.0
TEND_SECONDS = 0.5
# Most searches that lose their caller end sooner than a new worker could be made.
GRACE_SECONDS = 0.05

log = logging.getLogger("fairgate")


class Pool:
    def __init__(self, metrics: Metrics) -> None:
        self._turns = Turns(min(_cores(), MAX_CORES))
        self._guardrails: Sequence[Guardrail] = ()
        self._parent: Parent | None = None
        self._former: list[Parent] = []  # these stay until their workers have finished
        self._idle: dict[Worker, float] = {}  # oldest first
        self._busy: dict[asyncio.Task[bytes], Worker] = {}
        self._changing = asyncio.Lock()
        self._lost = metrics.counter("guardrail_workers_lost_total", "Workers cut off.", "reason")
        metrics.sampled(
            "guardrail_searches",
            "Searches in hand.",
            "state",
            lambda: [(("running",), len(self._busy)), (("waiting",), self._turns.waiting)],
        )

    async def configure(self, guardrails: Sequence[Guardrail]) -> None:
        """Raises ValueError, and stays as it was, if what they need cannot be loaded."""
        async with self._changing:
            if self._parent is None or guardrails != self._guardrails:
                await self._replace_parent(guardrails)

    async def run(self, job: Job, tenant: str) -> bytes:
        """The answer as JSON. Cancelling this stops the search."""
        async with self._turns.turn(tenant):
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

    async def tend(self) -> None:
        while True:
            await asyncio.sleep(TEND_SECONDS)
            for worker, since in list(self._idle.items())[:-SPARE_WORKERS]:
                if monotonic() - since > IDLE_SECONDS:
                    del self._idle[worker]
                    worker.kill()
            async with self._changing:
                for parent in set(self._former) - {each.parent for each in self._busy.values()}:
                    self._former.remove(parent)
                    await parent.stop()
                if self._parent is not None and not self._parent.alive:
                    try:
                        await self._replace_parent(self._guardrails)
                    except (OSError, ValueError) as error:
                        log.error("the guardrails sidecar cannot search: %s", error)

    async def close(self) -> None:
        for task in self._busy:
            task.cancel()
        await asyncio.gather(*self._busy, return_exceptions=True)
        self._dismiss_idle()
        for parent in filter(None, (*self._former, self._parent)):
            await parent.stop()

    async def _replace_parent(self, guardrails: Sequence[Guardrail]) -> None:
        parent = await Parent.start(guardrails)
        if self._parent is not None:
            self._former.append(self._parent)
        self._parent, self._guardrails = parent, guardrails
        self._dismiss_idle()
        with suppress(OSError, EOFError):  # it only spares the first search a wait
            self._idle[await parent.fork()] = monotonic()

    async def _take(self) -> Worker:
        while self._idle:
            worker, _ = self._idle.popitem()
            if worker.alive:
                return worker
            worker.kill()
        assert self._parent is not None
        return await self._parent.fork()

    def _release(self, task: asyncio.Task[bytes]) -> None:
        worker = self._busy.pop(task)
        if task.cancelled() or task.exception():
            self._lost[("stopped" if task.cancelled() else "died",)] += 1
            worker.kill()
        elif worker.parent is self._parent:
            self._idle[worker] = monotonic()
        else:
            worker.kill()

    def _dismiss_idle(self) -> None:
        while self._idle:
            self._idle.popitem()[0].kill()


def _cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
