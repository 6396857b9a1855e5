"""Admission for a single process: it drives the schedulers directly."""

from collections.abc import Iterable
from functools import partial
from time import monotonic

from fairgate.accounting.shares import ShareUsage
from fairgate.admission.leases import Lease
from fairgate.config.schema import Config
from fairgate.fairshare.messages import Ask, Grant, PoolState
from fairgate.fairshare.scheduler import Scheduler


class LocalAdmission:
    def __init__(self, config: Config, past: Iterable[ShareUsage]) -> None:
        shares = {org.name: org.share for org in config.org}
        self._pools = {
            pool.name: Scheduler(pool.name, pool.capacity, shares, config.fairshare.half_life)
            for pool in config.pool
        }
        for row in past:
            if scheduler := self._pools.get(row.pool):
                scheduler.restore(row.org, row.team, row.key_id, row.amount, monotonic())

    async def acquire(self, pool: str | None, ask: Ask) -> Lease:
        if pool is None:
            return Lease(Grant(ask.id, int(ask.batch), borrowed=False), None)
        scheduler = self._pools[pool]
        return Lease(scheduler.arrive(ask, monotonic()), partial(self._leave, scheduler))

    def _leave(self, scheduler: Scheduler, request_id: str, used: float) -> None:
        scheduler.leave(request_id, used, monotonic())

    def pools(self) -> list[PoolState]:
        return [scheduler.state(monotonic()) for scheduler in self._pools.values()]
