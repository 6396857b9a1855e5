"""One `/metrics` for all workers: whichever is asked collects from the others.

A worker saves the counts that it reports, and its successor adds them to its own. So no counter
ever falls, which Prometheus would take for a restart of them all.
"""

import asyncio
from contextlib import AsyncExitStack, suppress

import msgspec

from fairgate.server.workers import Worker
from fairgate.telemetry.metrics import Family, Metrics, combine, render

ANSWER_SECONDS = 2.0

_decode = msgspec.msgpack.Decoder(list[Family]).decode


class WorkerMetrics:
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
