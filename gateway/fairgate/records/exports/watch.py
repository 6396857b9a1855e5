"""Polls the exporters for the status of their exports, and adds their answers up."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from time import monotonic

from msgspec.structs import replace

from fairgate.infra.sidecars.client import Instance, SidecarClient, SidecarError
from fairgate.records.exports.client import Exports
from fairgate.wire.contracts.exporter import ExportStatus, Failure, Problem, Status

REMEMBERED_RUNS = 256

_COUNTS = ("delivered", "retries", "failed")
_BATCH = re.compile(r"requests/([^/]+)/[0-9/]+/([0-9]{10})[0-9]{9}-")
_IDLE = ExportStatus(0, 0, 0.0, 0, 0, 0)
_NO_EXPORTER = Problem("unavailable", "no exporter is running that knows it")


class ExportWatch:
    """Each export's status over all exporters, as of the last `poll`."""

    def __init__(self, sidecar: SidecarClient) -> None:
        self.statuses: dict[str, ExportStatus] = {}
        self._sidecar = sidecar
        self._exports = Exports(sidecar)
        self._runs: dict[str, dict[str, ExportStatus]] = {}
        self._totals: Counter[tuple[str, str]] = Counter()  # they go on when an exporter restarts
        self._polled_at = monotonic()

    async def poll(self, names: Iterable[str]) -> None:
        answers = await asyncio.gather(*map(self._ask, self._sidecar.instances))
        runs = {answer.run: answer.exports for answer in answers if isinstance(answer, Status)}
        problem = next((answer for answer in answers if isinstance(answer, Problem)), _NO_EXPORTER)
        for run, exports in runs.items():
            self._count(run, exports)
        now = monotonic()
        statuses = {}
        for name in names:
            if parts := [exports[name] for exports in runs.values() if name in exports]:
                statuses[name] = self._sum(name, parts)
            else:  # what was waiting still is
                last = self.statuses.get(name)
                lag = last.lag + now - self._polled_at if last else 0.0
                statuses[name] = replace(last or _IDLE, lag=lag, problem=problem)
        self.statuses, self._polled_at = statuses, now

    async def _ask(self, instance: Instance) -> Status | Problem:
        try:
            return await self._exports.status(instance)
        except SidecarError as error:
            message = f"the exporter at {instance.url}: {error}"
            return Problem("refused" if error.status == 401 else "unavailable", message)

    def _count(self, run: str, exports: dict[str, ExportStatus]) -> None:
        before = self._runs.pop(run, {})
        self._runs[run] = exports
        if len(self._runs) > REMEMBERED_RUNS:
            del self._runs[next(iter(self._runs))]
        for name, status in exports.items():
            for count in _COUNTS:
                more = getattr(status, count) - getattr(before.get(name, _IDLE), count)
                self._totals[name, count] += max(more, 0)

    def _sum(self, name: str, parts: list[ExportStatus]) -> ExportStatus:
        problems = [part.problem for part in parts if part.problem]
        failures = [_with_loss(part.last_failure) for part in parts if part.last_failure]
        return ExportStatus(
            waiting=sum(part.waiting for part in parts),
            waiting_bytes=sum(part.waiting_bytes for part in parts),
            lag=max(part.lag for part in parts),
            delivered=self._totals[name, "delivered"],
            retries=self._totals[name, "retries"],
            failed=self._totals[name, "failed"],
            problem=min(problems, key=lambda each: each.kind == "unavailable", default=None),
            last_failure=max(failures, key=lambda each: each.time, default=None),
        )


def _with_loss(failure: Failure) -> Failure:
    """Adds what was lost to a failure's reason, which the exporter cannot know."""
    if batch := _BATCH.match(failure.key):
        closed = f"{datetime.fromtimestamp(int(batch[2]), UTC):%Y-%m-%d %H:%M:%S} UTC"
        loss = f'The request log "{batch[1]}" lacks the batch that was closed at {closed}'
    elif failure.key.startswith("audit/"):
        loss = "Nothing is lost, since the database still has it"
    else:
        loss = "If it held request logs, they are lost"
    return replace(failure, reason=f"{failure.reason}. {loss}")
