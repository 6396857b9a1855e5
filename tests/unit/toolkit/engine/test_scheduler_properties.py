"""Random arrivals and aborts on engines small enough to run out of everything."""

import copy
import random
from collections import Counter

import pytest

from fairgate.toolkit.engine.scheduler import Scheduler, SchedulerConfig
from fairgate.toolkit.engine.sequence import Sequence, chain_hashes
from fairgate.toolkit.engine.sharing import Sharing

SEEDS = range(80)
LAST_STEP = 5000


def scenario(seed):
    """An engine, its sequences, and what is done to them before which step."""
    rng = random.Random(seed)
    config = SchedulerConfig(
        slots=rng.choice([1, 3, 4, 6, 6]),
        kv_blocks=rng.choice([20, 26, 40, 200]),
        block_size=4,
        token_budget=rng.choice([6, 16, 1000, 1000]),
        by_priority=rng.random() < 0.85,
        reclaim=rng.random() < 0.6,
    )
    sequences, events = [], []
    for _ in range(30):
        blocks = [rng.choice([b"a", b"a", b"a", b"b"]) for _ in range(rng.randint(0, 10))]
        owner = rng.random() < 0.4
        sequence = Sequence(
            rng.randint(1, 40),
            rng.randint(0, 40),
            priority=rng.choice([0, 1] if owner else [10, 11, 20]),
            block_hashes=chain_hashes(rng.choice(["x", "y"]), blocks),
        )
        sequences.append(sequence)
        arrival = rng.randrange(0, 200, 40 if owner else 1)  # owners return in bursts
        events.append((arrival, "add", sequence))
        if rng.random() < 0.2:
            events.append((arrival + rng.randint(1, 40), "abort", sequence))
    return Scheduler(config), sequences, sorted(events, key=lambda event: event[0])


def play(scheduler, events, take_steps):
    """Yield the step count so far with each result of `take_steps(most)`, until all is done."""
    now = 0
    while events or not scheduler.idle:
        assert now < LAST_STEP, "some sequence never ends"
        while events and events[0][0] == now:
            _, action, sequence = events.pop(0)
            getattr(scheduler, action)(sequence)
        step = take_steps((events[0][0] if events else LAST_STEP) - now)
        now += step.count
        yield now, step


def assert_blocks_add_up(scheduler):
    pool, running = scheduler.pool, scheduler.running
    shared = {name for each in running for name in each.hashes[: each.named]}
    private = sum(each.blocks - each.named for each in running)
    assert len(shared) + private + pool.free == pool.capacity
    assert len(pool.idle_hashes()) <= pool.free
    assert shared.isdisjoint(pool.idle_hashes())
    assert all(each.blocks == pool.blocks_for(each.computed) for each in running)
    assert all(each.blocks == 0 for each in scheduler.waiting)


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_leaks_and_every_sequence_ends(seed):
    scheduler, sequences, events = scenario(seed)
    aborted = {sequence for _, action, sequence in events if action == "abort"}
    tokens, finishes = Counter(), Counter()
    for _, step in play(scheduler, events, lambda _: scheduler.step()):
        assert_blocks_add_up(scheduler)
        assert len(scheduler.running) + len(step.finished) <= scheduler.config.slots
        assert step.recomputed_tokens <= step.prefill_tokens <= scheduler.config.token_budget
        tokens.update(step.produced)
        finishes.update(step.finished)
    assert scheduler.pool.free == scheduler.pool.capacity
    for sequence in set(sequences) - aborted:
        assert (finishes[sequence], tokens[sequence]) == (1, sequence.output_tokens)


@pytest.mark.parametrize("seed", SEEDS)
def test_reclaim_evicts_only_borrowers_and_only_to_start_an_owner(seed):
    scheduler, _, events = scenario(seed)
    for _, step in play(scheduler, events, lambda _: scheduler.step()):
        if step.reclaimed:
            assert all(each.priority >= 10 for each in step.preempted[: step.reclaimed])
            assert {each.priority < 10 for each in step.admitted} == {True}
        elif step.preempted:
            assert step.admitted == []


def has_room_once_gone(scheduler, waiter, leavers):
    scheduler, waiter, leavers = copy.deepcopy((scheduler, waiter, leavers))
    for each in leavers:
        scheduler.abort(each)
    return len(scheduler.running) < scheduler.config.slots and scheduler.pool.fits(waiter)


def test_victims_are_enough_and_each_is_needed():
    sizes = Counter()
    for seed in SEEDS[:40]:
        scheduler, sequences, events = scenario(seed)
        slots, pool = scheduler.config.slots, scheduler.pool
        for now, _ in play(scheduler, events, lambda _, each=scheduler: each.step()):
            owner = Sequence(75, 1, block_hashes=sequences[now % len(sequences)].hashes)
            if now % 5 or (len(scheduler.running) < slots and pool.fits(owner)):
                continue
            # Only then does the cache alone say who fits: no running request is about to grow.
            steady = all(each.decoding and each.computed % 4 for each in scheduler.running)
            if not (scheduler.sharing and steady):
                continue
            sharing = Sharing(pool, slots, scheduler.config.token_budget)
            plan = sharing.plan(scheduler.running, [owner])
            victims = [work.request for work in plan.pause] if plan else []
            borrowers = [each for each in scheduler.running if each.rank[0] >= 10]
            assert has_room_once_gone(scheduler, owner, victims or borrowers) == bool(victims)
            for spared in victims:
                others = [each for each in victims if each is not spared]
                assert not has_room_once_gone(scheduler, owner, others)
            sizes[len(victims)] += 1
    assert {0, 1, 2, 3} <= set(sizes)


def history(seed, *, leap):
    scheduler, sequences, events = scenario(seed)
    number = {sequence: index for index, sequence in enumerate(sequences)}

    def numbers(group):
        return [number[each] for each in group]

    states, happenings = {}, []
    take_steps = scheduler.advance if leap else lambda _: scheduler.step()
    for now, step in play(scheduler, events, take_steps):
        states[now] = (
            [
                (number[each], each.generated, each.computed, each.blocks)
                for each in scheduler.running
            ],
            numbers(scheduler.waiting),
            numbers(step.produced),
            scheduler.pool.free,
            scheduler.pool.idle_hashes(),
        )
        news = [numbers(group) for group in (step.admitted, step.finished, step.preempted)]
        if any(news) or step.prefill_tokens:
            happenings.append((now, news, step.prefill_tokens, step.recomputed_tokens))
    return states, happenings


@pytest.mark.parametrize("seed", SEEDS)
def test_advancing_equals_single_steps(seed):
    every_state, expected = history(seed, leap=False)
    some_states, happenings = history(seed, leap=True)
    assert happenings == expected
    assert some_states == {now: every_state[now] for now in some_states}
    assert len(some_states) < len(every_state)


def test_the_scenarios_reach_the_hard_cases():
    seen = Counter()
    for seed in SEEDS:
        scheduler, sequences, events = scenario(seed)
        for _, step in play(scheduler, events, scheduler.advance):
            seen["growth"] += len(step.preempted) > step.reclaimed
            seen["reclaim"] += step.reclaimed > 0
            seen["several victims"] += step.reclaimed > 1
            seen["recomputation"] += step.recomputed_tokens > 0
        seen["cache hit"] += sum(each.cached_tokens > 0 for each in sequences)
    assert min(seen.values()) >= 3, seen
