"""The routes of the guardrails sidecar."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fairgate.contracts.guardrails import FIND, JUDGE, Find, Judge
from fairgate_sidecars.guardrails.checks import Checks
from fairgate_sidecars.guardrails.pool import Pool
from fairgate_sidecars.host import Host


@asynccontextmanager
async def serve(host: Host) -> AsyncIterator[None]:
    pool = Pool(host.metrics)
    checks = Checks(pool)
    await checks.configure(host.config)
    host.on_reload.append(checks.configure)
    host.post(FIND, Find, lambda call, _: checks.find(call))
    host.post(JUDGE, Judge, lambda call, _: checks.judge(call))
    tending = asyncio.create_task(pool.tend())
    try:
        yield
    finally:
        tending.cancel()
        await asyncio.gather(tending, return_exceptions=True)
        checks.close()
        await pool.close()
