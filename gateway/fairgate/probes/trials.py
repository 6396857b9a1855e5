"""Experiments on the scheduler of a full engine.

Fillers hold the engine and do not end by themselves, so nothing changes unless a trial changes
it. Each verdict thus rests on a state that lasts, not on which of two sockets was read first.
"""

from dataclasses import dataclass

from fairgate.probes.engine import LOW_PRIORITY, ProbeError
from fairgate.probes.load import Load
from fairgate.probes.readings import SETTLE_STEPS, Limit, LimitFinder, Reading

# One request for each trial, on top of the fillers.
TRIAL_REQUESTS = 2
_FILLER_PROMPT_TOKENS = 4
_MAX_TOKENS = 32_768
_ASSUMED_CONTEXT = 2048
# An engine that preempts for an owner does so within a few steps.
_OWNER_PATIENCE_STEPS = 64


@dataclass(frozen=True)
class Fill:
    limit: Limit | None  # None: it ran all that it was sent
    running: int


async def saturate(load: Load, expected: int, most: int) -> Fill:
    """Adds fillers, up to `most`, until some are left waiting."""
    # The oldest has the worst priority, which `_preempts_worst_first` relies on.
    oldest = load.send(_FILLER_PROMPT_TOKENS, _filler_tokens(load), LOW_PRIORITY + 1)
    await load.hold_until(lambda _: oldest.started)
    level = expected
    while True:
        level = min(level + 2, most)
        while len(load.streams) < level:
            load.send(_FILLER_PROMPT_TOKENS, _filler_tokens(load))
        fill = await _settled(load)
        if fill.limit or level == most:
            return fill
        level *= 2


async def orders_by_priority(load: Load) -> bool:
    """Queues a better request behind the waiting fillers, and makes room for one."""
    late = load.send(_FILLER_PROMPT_TOKENS, _filler_tokens(load), LOW_PRIORITY - 1)
    if (await load.hold_for()).preempted:
        return await _preempts_worst_first(load)
    ahead = [stream for stream in load.streams if not stream.started and stream is not late]
    if not late.started:
        load.abort([stream for stream in load.streams if stream.started][-1])
    await load.hold_until(
        lambda reading: reading.preempted or any(each.started for each in (late, *ahead))
    )
    if (await load.hold_for()).preempted:
        return await _preempts_worst_first(load)
    if late.started and all(stream.started for stream in ahead):
        raise ProbeError("all the waiting requests started together")
    return late.started


async def starts_an_owner(load: Load) -> bool:
    """Whether a request at priority 0 gets in while no filler leaves."""
    before = await load.hold_for()
    if not before.waiting:
        raise ProbeError("the engine did not stay full")
    size = _owner_prompt_tokens(load, before)
    owner = load.send(size, _filler_tokens(load) - size, priority=0)
    queued = await load.hold_until(lambda _: True)
    # A small token budget spreads the reading of its prompt over many steps.
    end = queued.step + _OWNER_PATIENCE_STEPS + size // 64
    await load.hold_until(lambda reading: owner.started or reading.step >= end)
    if not owner.started:
        return False
    if not (await load.hold_for(2 * SETTLE_STEPS)).preempted:
        raise ProbeError("a request at priority 0 started, but nothing was preempted for it")
    return True


async def _settled(load: Load) -> Fill:
    finder = LimitFinder()
    while True:
        reading = await load.hold_until(lambda _: True)
        limit = finder.feed(reading)
        if limit or reading.started == reading.open:
            return Fill(limit, reading.running)


async def _preempts_worst_first(load: Load) -> bool:
    """Out of KV blocks, the queue churns too much to read its order. The victim tells instead.

    The priority policy takes the worst priority, which is the oldest filler's. First come, first
    served takes the newest.
    """
    oldest = load.streams[0]
    await load.hold_for()
    tokens = oldest.tokens
    await load.hold_for(2 * SETTLE_STEPS)
    return oldest.tokens == tokens


def _owner_prompt_tokens(load: Load, reading: Reading) -> int:
    """Too long for the gap that is left when a filler is preempted for want of KV blocks."""
    longest = _FILLER_PROMPT_TOKENS + max(stream.tokens for stream in load.streams)
    size = 2 * longest + _OWNER_PATIENCE_STEPS + (load.baseline.block_size or 16)
    if size + 2 * _OWNER_PATIENCE_STEPS <= _filler_tokens(load):
        return size
    if reading.preempted or reading.kv_is_full:
        raise ProbeError("its KV cache ran out before its slots, and its context is too short")
    return _FILLER_PROMPT_TOKENS


def _filler_tokens(load: Load) -> int:
    context = min(load.engine.context or _ASSUMED_CONTEXT, _MAX_TOKENS)
    return max(1, context - _FILLER_PROMPT_TOKENS)
