"""Checks the prefix cache with one prompt, sent twice under one salt and once under another."""

from dataclasses import dataclass

import msgspec

from fairgate.proxy.upstreams.metrics import EngineMetrics
from fairgate.toolkit.probes.engine import Engine, ProbeError, new_prompt, new_salt
from fairgate.toolkit.probes.findings import CACHE_CHECKS, Finding, alike

# Only whole blocks are cached. They hold 16 tokens on most GPUs, 128 on a CPU, and can pass
# 1,000 for hybrid models, so the guess for an engine that does not say is generous.
_ASSUMED_BLOCK = 2048
_DETAILS_FIX = "Start vLLM with --enable-prompt-tokens-details."
_CACHING_FIX = "Start vLLM with --enable-prefix-caching."


@dataclass(frozen=True)
class Hits:
    """How many of a prompt's tokens came from the cache. None where that source does not say."""

    reported: int | None  # by the answer's usage
    counted: int | None = None  # by the engine's metrics

    @property
    def tokens(self) -> int | None:
        return self.counted if self.reported is None else self.reported


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


class _Completion(msgspec.Struct):
    usage: _Usage


async def check_cache(engine: Engine, *, isolated: bool) -> list[Finding]:
    try:
        metrics = await engine.metrics()
        caching = metrics.prefix_caching if metrics else None
        prompt, salt = new_prompt(_prompt_size(engine, metrics)), new_salt()
        await _send(engine, prompt, salt)
        repeated = await _send(engine, prompt, salt)
        foreign = await _send(engine, prompt, new_salt()) if isolated else None
    except ProbeError as error:
        return alike(CACHE_CHECKS, "unknown", str(error))
    return [judge_reporting(repeated, caching), judge_salt(repeated, foreign, caching)]


def judge_reporting(repeated: Hits, caching: bool | None) -> Finding:
    """Whether the engine reports cache hits. `caching` is what its metrics say, if anything."""
    if repeated.reported:
        detail = f"a repeated prompt was reported with {repeated.reported:,} cached tokens"
        return Finding("cached_tokens", "ok", detail)
    if caching is False:
        detail = "prefix caching is off, so every prompt is computed and charged in full"
        return Finding("cached_tokens", "warning", detail, _CACHING_FIX)
    if repeated.reported is None and (repeated.counted or (caching and repeated.counted is None)):
        detail = "it caches prompts but does not report it, so cache hits are charged in full"
        return Finding("cached_tokens", "failed", detail, _DETAILS_FIX)
    if caching:
        return Finding("cached_tokens", "unknown", "caching is on, but a repeated prompt missed")
    if repeated.reported is None:
        detail = "it reports no cached tokens, and does not say whether prefix caching is on"
        return Finding("cached_tokens", "warning", detail, f"{_DETAILS_FIX} Then check again.")
    detail = "a repeated prompt missed the cache, so prefix caching seems to be off"
    return Finding("cached_tokens", "warning", detail, _CACHING_FIX)


def judge_salt(repeated: Hits, foreign: Hits | None, caching: bool | None) -> Finding:
    """Whether a salt keeps one tenant's prompts from another's cache hits."""
    if foreign is None:
        return Finding("salt", "skipped", 'cache_isolation is "none"')
    if foreign.tokens:
        detail = "a prompt cached under one salt hit under another, so tenants share a cache"
        fix = "Upgrade vLLM, and make sure that no proxy in front of it drops cache_salt."
        return Finding("salt", "failed", detail, fix)
    if caching is False:
        return Finding("salt", "skipped", "prefix caching is off, so there is nothing to share")
    # Some releases leave the count out when it is zero, so silence after a hit is a miss.
    if repeated.reported or (repeated.counted and foreign.counted == 0):
        return Finding("salt", "ok", "a cached prompt hit under its own salt only")
    return Finding("salt", "unknown", "no cache hit could be observed")


def _prompt_size(engine: Engine, metrics: EngineMetrics | None) -> int:
    block = (metrics and metrics.block_size) or _ASSUMED_BLOCK
    # The last token is always computed, and speculative decoding gives up one more block.
    size = 2 * block + 1
    return min(size, engine.context - 2) if engine.context else size


async def _send(engine: Engine, prompt: list[int], salt: str) -> Hits:
    before = await engine.metrics()
    answer = await engine.complete(prompt, salt)
    if answer.status != 200:
        raise ProbeError(f"/v1/completions {engine.describe(answer)}")
    try:
        details = msgspec.json.decode(answer.body, type=_Completion).usage.prompt_tokens_details
    except (ValueError, RecursionError):
        raise ProbeError("its answer has no usage that can be read") from None
    reported, after = details.cached_tokens if details else None, await engine.metrics()
    # The counters speak of this request only if they moved by exactly its length.
    if before and after and after.cache_queries - before.cache_queries == len(prompt):
        return Hits(reported, after.cache_hits - before.cache_hits)
    return Hits(reported)
