"""The routes of the guardrails sidecar."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec
from sanic import Request

from fairgate.config.schema import Config
from fairgate.contracts.guardrails import FIND, JUDGE, Find, Judge, Verdict
from fairgate_sidecars.guardrails.pool import Pool
from fairgate_sidecars.guardrails.worker import Screen, Search
from fairgate_sidecars.host import Host


@asynccontextmanager
async def serve(host: Host) -> AsyncIterator[None]:
    pool = Pool(host.metrics)

    async def configure(config: Config) -> None:
        await pool.configure([each for each in config.guardrail if each.masks])

    async def find(call: Find, request: Request) -> object:
        known = {each.name: each for each in host.config.guardrail}
        job = Search([known[name] for name in call.guardrails], call.texts)
        return msgspec.Raw(await pool.run(job, call.tenant))

    async def judge(call: Judge, request: Request) -> Verdict:
        job = Screen([m.content for m in call.messages if m.role == "user"])
        found = msgspec.json.decode(await pool.run(job, call.tenant))
        return Verdict(sorted({name for each in found for name in each}))

    await configure(host.config)
    host.on_reload.append(configure)
    host.post(FIND, Find, find)
    host.post(JUDGE, Judge, judge)
    try:
        yield
    finally:
        await pool.close()
