"""The routes of the guardrails sidecar."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fairgate.contracts.guardrails import FIND, JUDGE, Find, Judge
from fairgate_sidecars.guardrails.checks import Checks
from fairgate_sidecars.guardrails.pool import Pool
from fairgate_sidecars.host import Host, alongside


@asynccontextmanager
async def serve(host: Host) -> AsyncIterator[None]:
    pool = Pool(host.metrics)
    checks = Checks(pool)
    await checks.configure(host.config)
    host.on_reload.append(checks.configure)
    host.post(FIND, Find, lambda call, _: checks.find(call))
    host.post(JUDGE, Judge, lambda call, _: checks.judge(call))
    try:
        async with alongside(pool.tend()):
            yield
    finally:
        checks.close()
        await pool.close()
