"""The routes of the guardrails sidecar.

Runs a configuration's guardrails, each call within its deadline.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec

from fairgate.infra.config.schema import Config
from fairgate.infra.config.schema.guardrails import Guardrail
from fairgate.infra.config.secrets import read_secret
from fairgate.wire.contracts.guardrails import FIND, JUDGE, Find, Judge, Verdict
from fairgate.wire.errors import ApiError, invalid, quoted
from fairgate_sidecars.guardrails.judges import calls as external
from fairgate_sidecars.guardrails.judges import injection_judge, llama_guard, prompt_guard
from fairgate_sidecars.guardrails.judges.calls import Calls, GuardModel
from fairgate_sidecars.guardrails.judges.pieces import Verdicts, segments
from fairgate_sidecars.guardrails.pool import Pool
from fairgate_sidecars.guardrails.worker import Screen, Search
from fairgate_sidecars.host import Host, alongside

MAX_SECONDS = 600.0
_SCREENED_AT_ONCE = 4096


class Checks:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._calls = Calls()
        self._verdicts = Verdicts()
        self._current: dict[str, Guardrail] = {}
        self._removed: dict[str, Guardrail] = {}
        self._tokens: dict[str, str] = {}
        self._reloads = 0

    async def configure(self, config: Config) -> None:
        tokens = {
            each.name: await asyncio.to_thread(read_secret, each.token_file)
            for each in config.guardrail
            if each.token_file
        }
        await self._pool.configure([each for each in config.guardrail if each.masks])
        # Streams that began before the reload go on, but nothing more is sent to a removed service.
        self._removed = {name: each for name, each in self._current.items() if each.type != "http"}
        self._current = {each.name: each for each in config.guardrail}
        self._tokens = tokens
        self._reloads += 1  # a model may be another one now
        self._calls.close()

    async def find(self, call: Find) -> msgspec.Raw:
        guardrails = [self._named(name, masks=True) for name in call.guardrails]
        if not all(0 <= text.start <= len(text.text) for text in call.texts):
            raise invalid("texts", "A text's start lies outside it.")
        async with _deadline(call.timeout):
            return msgspec.Raw(await self._pool.run(Search(guardrails, call.texts), call.tenant))

    async def judge(self, call: Judge) -> Verdict:
        guardrail = self._named(call.guardrail, masks=False)
        async with _deadline(call.timeout):
            return await self._verdict(guardrail, call)

    def close(self) -> None:
        self._calls.close()

    async def _verdict(self, guardrail: Guardrail, call: Judge) -> Verdict:
        if guardrail.type == "http":
            return await external.ask(
                self._calls, guardrail, self._tokens.get(call.guardrail), call
            )
        scope = self._reloads, guardrail.name, call.tenant
        roles = ("user", "tool") if guardrail.tool_results else ("user",)
        texts = [each.content for each in call.messages if each.role in roles]
        if guardrail.type == "injection_patterns":
            screen = partial(self._screen, call.tenant)
            return await self._verdicts.judge(scope, texts, screen, batch=_SCREENED_AT_ONCE)

        if call.way is None:
            raise invalid("way", "This guardrail needs a way to its model.")
        model = GuardModel(self._calls, guardrail, call.way)
        if guardrail.type == "llama_guard":
            turns = llama_guard.conversations(call)
            return await self._verdicts.judge(scope, turns, partial(llama_guard.ask, model))
        if guardrail.type == "injection_judge":
            sizes = injection_judge.SEGMENT_BYTES, injection_judge.OVERLAP_BYTES
            ask, batch = partial(injection_judge.ask, model), 1
        else:
            sizes = prompt_guard.SEGMENT_BYTES, prompt_guard.OVERLAP_BYTES
            ask, batch = partial(prompt_guard.ask, model, guardrail), prompt_guard.BATCH
        pieces = (piece for text in texts for piece in segments(text, *sizes))
        return await self._verdicts.judge(scope, pieces, ask, batch=batch)

    async def _screen(self, tenant: str, texts: list[str]) -> list[list[str]]:
        answer = await self._pool.run(Screen(texts), tenant)
        return msgspec.json.decode(answer, type=list[list[str]])

    def _named(self, name: str, *, masks: bool) -> Guardrail:
        guardrail = self._current.get(name) or self._removed.get(name)
        if guardrail is None or guardrail.masks != masks:
            message = f"No guardrail {quoted(name)} {'finds spans' if masks else 'judges'} here."
            raise ApiError(404, "unknown_guardrail", message)
        return guardrail


@asynccontextmanager
async def _deadline(seconds: float) -> AsyncIterator[None]:
    if seconds <= 0:
        raise invalid("timeout", "The timeout must be positive.")
    seconds = min(seconds, MAX_SECONDS)
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise ApiError(504, "timeout", f"The check took more than {seconds:g} s.") from None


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
