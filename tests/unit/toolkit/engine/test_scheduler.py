import pytest

from fairgate.toolkit.engine.scheduler import Scheduler, SchedulerConfig
from fairgate.toolkit.engine.sequence import Sequence, Step, Timing, chain_hashes


def engine(**config):
    return Scheduler(SchedulerConfig(**{"block_size": 4, **config}))


def add(scheduler, prompt=4, output=100, priority=0, text=b"", salt=None):
    """Each byte of `text` stands for the content of one block."""
    hashes = chain_hashes(salt, [bytes([byte]) for byte in text])
    sequence = Sequence(prompt, output, priority=priority, block_hashes=hashes)
    scheduler.add(sequence)
    return sequence


def start(scheduler, **sequence):
    started = add(scheduler, **sequence)
    # The rules may first take a step to learn what decoding costs.
    assert (scheduler.step().admitted or scheduler.step().admitted) == [started]
    return started


def drain(scheduler):
    steps = []
    while not scheduler.idle:
        steps.append(scheduler.step())
    return steps


def finish_order(scheduler):
    return [sequence for step in drain(scheduler) for sequence in step.finished]


def until_preemption(scheduler):
    while not (step := scheduler.step()).preempted:
        assert not scheduler.idle
    return step


class TestAdmission:
    def test_lowest_priority_goes_first_and_ties_go_by_arrival(self):
        scheduler = engine(slots=1)
        queued = [add(scheduler, output=2, priority=p) for p in (10, 0, 1, -1, 0, 100, 10)]
        assert finish_order(scheduler) == [queued[i] for i in (3, 1, 4, 2, 0, 6, 5)]

    def test_priorities_mean_nothing_without_the_policy(self):
        scheduler = engine(slots=1, by_priority=False)
        queued = [add(scheduler, output=2, priority=p) for p in (10, 0, -1)]
        assert finish_order(scheduler) == queued

    def test_waiting_earns_nothing(self):
        scheduler = engine(slots=1)
        starved = add(scheduler, priority=10)
        for _ in range(50):
            start(scheduler, output=1)
        assert scheduler.waiting == [starved]

    def test_owners_wait_for_a_slot_until_a_borrower_leaves(self):
        scheduler = engine(slots=2)
        borrowers = [start(scheduler, priority=100) for _ in range(2)]
        owner, urgent = add(scheduler, priority=0), add(scheduler, priority=-1)
        assert not any(scheduler.step().preempted for _ in range(20))
        assert scheduler.waiting == [urgent, owner]
        scheduler.abort(borrowers[0])
        assert scheduler.step().admitted == [urgent]

    def test_a_head_short_of_blocks_evicts_nobody_and_is_not_passed(self):
        scheduler = engine(kv_blocks=10)
        borrower = start(scheduler, prompt=21, output=4, priority=100)
        owner, small = add(scheduler, prompt=20, output=1), add(scheduler, prompt=1, output=1)
        steps = drain(scheduler)
        assert [step.admitted for step in steps] == [[], [], [], [owner, small]]
        assert steps[2].finished == [borrower]
        assert borrower.preemptions == 0

    def test_the_whole_prompt_must_fit_though_only_a_chunk_is_read(self):
        scheduler = engine(slots=2, kv_blocks=10, token_budget=8)
        start(scheduler, prompt=5, output=3)
        add(scheduler, prompt=36, output=1)
        assert scheduler.step().admitted == []

    def test_a_sequence_that_could_never_finish_is_refused(self):
        scheduler = engine(kv_blocks=2)
        with pytest.raises(ValueError, match="do not fit"):
            add(scheduler, prompt=4, output=6)
        largest = add(scheduler, prompt=4, output=5)
        assert finish_order(scheduler) == [largest]

    def test_a_sequence_without_output_ends_with_its_prompt(self):
        scheduler = engine()
        embedding = add(scheduler, prompt=9, output=0)
        step = scheduler.step()
        assert (step.produced, step.finished, step.prefill_tokens) == ([], [embedding], 9)


class TestTokenBudget:
    def test_a_long_prompt_is_read_in_chunks_before_its_first_token(self):
        scheduler = engine(slots=2, token_budget=10)
        add(scheduler, prompt=25, output=2)
        outcome = [(step.prefill_tokens, len(step.produced)) for step in drain(scheduler)]
        assert outcome == [(10, 0), (10, 0), (5, 1), (0, 1)]

    def test_running_sequences_are_served_before_a_better_newcomer(self):
        scheduler = engine(slots=2, token_budget=10)
        start(scheduler, prompt=24, priority=100)
        owner = add(scheduler, prompt=20)
        assert scheduler.step().admitted == []
        assert scheduler.step().admitted == [owner]
        assert owner.computed == 10 - 4


class TestGrowth:
    def test_only_the_largest_priority_is_preempted_and_it_loses_no_output(self):
        scheduler = engine(kv_blocks=18)
        worst, middle, best = (
            start(scheduler, prompt=9, output=20, priority=p) for p in (20, 10, 0)
        )
        assert until_preemption(scheduler).preempted == [worst]
        kept = worst.generated
        steps = drain(scheduler)
        assert (worst.preemptions, middle.preemptions, best.preemptions) == (1, 0, 0)
        assert kept > 0
        assert kept + sum(worst in step.produced for step in steps) == 20
        assert sum(step.recomputed_tokens for step in steps) > 0
        assert (worst.prompt_tokens, worst.cached_tokens) == (9, 0)

    def test_the_latest_arrival_loses_a_tie(self):
        scheduler = engine(kv_blocks=4)
        _, late = add(scheduler, output=12), add(scheduler, output=12)
        assert until_preemption(scheduler).preempted == [late]

    def test_without_the_policy_the_latest_arrival_loses(self):
        scheduler = engine(kv_blocks=4, by_priority=False)
        _, late = add(scheduler, output=12, priority=100), add(scheduler, output=12)
        assert until_preemption(scheduler).preempted == [late]

    def test_the_one_that_asks_for_a_block_can_be_the_victim(self):
        scheduler = engine(kv_blocks=2)
        other, asker = add(scheduler, prompt=1, output=4), add(scheduler, output=4, priority=10)
        scheduler.step()
        step = scheduler.step()
        assert (step.preempted, step.produced) == ([asker], [other])

    def test_a_victim_that_was_already_planned_gets_no_token(self):
        scheduler = engine(kv_blocks=2)
        borrower = start(scheduler, prompt=1, output=4, priority=10)
        owner = start(scheduler, output=4)
        step = scheduler.step()
        assert (step.preempted, step.produced) == ([borrower], [owner])

    def test_a_step_that_preempted_admits_nobody(self):
        scheduler = engine(kv_blocks=6)
        add(scheduler, output=8)
        borrower = add(scheduler, prompt=19, output=4, priority=10)
        scheduler.step()
        newcomer = add(scheduler, prompt=1, output=1)
        step = scheduler.step()
        assert (step.preempted, step.admitted) == ([borrower], [])
        assert scheduler.step().admitted == [newcomer]

    def test_a_victim_keeps_its_place_among_its_equals(self):
        scheduler = engine(slots=2, kv_blocks=4)
        _, victim, later = (add(scheduler, output=12, priority=p) for p in (0, 10, 10))
        until_preemption(scheduler)
        assert scheduler.waiting == [victim, later]


class TestAbort:
    def test_an_abort_frees_the_slot_and_the_blocks(self):
        scheduler = engine()
        assert scheduler.abort(start(scheduler, prompt=30, text=b"abcdefg"))
        assert scheduler.idle
        assert scheduler.pool.free == scheduler.pool.capacity

    def test_an_abort_takes_just_that_sequence_out_of_the_queue(self):
        scheduler = engine()
        first, second, third = (add(scheduler) for _ in range(3))
        assert scheduler.abort(second)
        assert not scheduler.abort(second)
        assert scheduler.waiting == [first, third]


class TestPrefixCache:
    @staticmethod
    def cached(scheduler, text, prompt=None, salt=None):
        sequence = add(scheduler, prompt or 4 * len(text) + 1, 1, text=text, salt=salt)
        drain(scheduler)
        return sequence.cached_tokens

    def test_hits_are_whole_leading_blocks(self):
        scheduler = engine()
        assert self.cached(scheduler, b"abc") == 0
        assert self.cached(scheduler, b"abc") == 12
        assert self.cached(scheduler, b"abx") == 8
        assert self.cached(scheduler, b"xbc") == 0

    def test_a_partial_block_is_not_kept(self):
        scheduler = engine()
        self.cached(scheduler, b"abc", prompt=11)
        assert self.cached(scheduler, b"abc") == 8

    def test_the_last_token_is_always_computed(self):
        scheduler = engine()
        self.cached(scheduler, b"abc")
        assert self.cached(scheduler, b"abc", prompt=12) == 8

    def test_salts_share_nothing(self):
        scheduler = engine()
        hits = [self.cached(scheduler, b"ab", salt=salt) for salt in ("A", "B", None, "A")]
        assert hits == [0, 0, 0, 8]

    def test_sequences_admitted_together_hold_one_copy(self):
        scheduler = engine(kv_blocks=5)
        twins = [add(scheduler, prompt=13, output=2, text=b"abc") for _ in range(2)]
        step = scheduler.step()
        assert (step.admitted, step.prefill_tokens) == (twins, 14)

    def test_the_longest_idle_prompt_is_evicted_from_its_end(self):
        scheduler = engine(kv_blocks=6)
        for text in (b"ab", b"cd", b"ab", b"ef"):
            self.cached(scheduler, text)
        assert self.cached(scheduler, b"ab") == 8
        assert self.cached(scheduler, b"cd") == 4


class TestReclaim:
    def test_an_owner_takes_the_worst_borrowers_slot_in_its_first_step(self):
        scheduler = engine(slots=3, reclaim=True)
        _, worst, _ = (start(scheduler, priority=p) for p in (20, 20, 10))
        owner = add(scheduler, priority=1)
        step = scheduler.step()
        assert (step.preempted, step.reclaimed, step.admitted) == ([worst], 1, [owner])
        assert owner in step.produced
        assert worst not in step.produced

    def test_a_burst_of_owners_takes_one_slot_each(self):
        scheduler = engine(slots=4, reclaim=True)
        for _ in range(4):
            start(scheduler, priority=10)
        owners = [add(scheduler) for _ in range(3)]
        step = scheduler.step()
        assert (step.admitted, step.reclaimed) == (owners, 3)

    @pytest.mark.parametrize(("running", "waiting"), [(9, 0), (100, 10)])
    def test_only_an_owner_evicts_and_only_a_borrower(self, running, waiting):
        scheduler = engine(slots=1, reclaim=True)
        start(scheduler, priority=running)
        add(scheduler, priority=waiting)
        assert scheduler.step().preempted == []

    def test_reclaim_is_off_without_the_priority_policy(self):
        scheduler = engine(slots=1, reclaim=True, by_priority=False)
        start(scheduler, priority=100)
        add(scheduler)
        assert scheduler.step().preempted == []

    def test_blocks_are_taken_from_no_more_borrowers_than_needed(self):
        scheduler = engine(kv_blocks=9, reclaim=True)
        borrowers = [add(scheduler, prompt=9, output=4, priority=10) for _ in range(3)]
        scheduler.step()
        owner = add(scheduler, prompt=17, output=2)
        step = scheduler.step()
        assert (set(step.preempted), step.admitted) == ({borrowers[2], borrowers[1]}, [owner])

    def test_a_small_borrower_is_spared_if_a_large_one_must_go_anyway(self):
        scheduler = engine(kv_blocks=9, reclaim=True)
        large = add(scheduler, prompt=29, output=4, priority=10)
        add(scheduler, prompt=1, output=4, priority=20)
        scheduler.step()
        add(scheduler, prompt=17, output=2)
        assert scheduler.step().preempted == [large]

    def test_nobody_is_evicted_if_all_borrowers_would_not_be_enough(self):
        scheduler = engine(kv_blocks=9, reclaim=True)
        start(scheduler, prompt=21, output=4)
        start(scheduler, prompt=9, output=4, priority=10)
        add(scheduler, prompt=17, output=2)
        step = scheduler.step()
        assert (step.preempted, step.admitted) == ([], [])

    def test_blocks_that_an_owner_shares_do_not_count_as_gained(self):
        scheduler = engine(kv_blocks=7, reclaim=True)
        start(scheduler, prompt=21, output=4, text=b"abcde")
        start(scheduler, prompt=21, output=4, text=b"abcde", priority=10)
        add(scheduler, prompt=5, output=2)
        assert scheduler.step().preempted == []

    def test_an_owner_short_only_of_token_budget_takes_it_and_evicts_nobody(self):
        scheduler = engine(slots=2, token_budget=10, reclaim=True)
        start(scheduler, prompt=40, priority=10)
        owner = add(scheduler)
        step = scheduler.step()
        assert (step.preempted, step.admitted, step.read) == ([], [owner], {owner: 4})

    def test_the_borrower_pauses_once_and_recomputes_only_its_partial_block(self):
        scheduler = engine(slots=1, reclaim=True)
        borrower = start(scheduler, prompt=10, output=30, priority=10)
        for _ in range(8):
            scheduler.step()
        owner = add(scheduler, output=50)
        steps = drain(scheduler)
        assert [each for step in steps for each in step.finished] == [owner, borrower]
        assert (borrower.preemptions, borrower.generated) == (1, 30)
        assert sum(step.recomputed_tokens for step in steps) == (10 + 8) % 4


class TestAdvance:
    def test_advancing_stops_at_the_limit_and_then_at_the_first_finish(self):
        scheduler = engine(slots=2)
        short, _, _ = (add(scheduler, output=size) for size in (50, 80, 80))
        steps = [scheduler.advance(limit) for limit in (1000, 20, 1000)]
        assert [step.count for step in steps] == [1, 20, 29]
        assert steps[-1].finished == [short]

    def test_advancing_stops_just_before_blocks_run_out(self):
        scheduler = engine(kv_blocks=10)
        _, late = add(scheduler, output=30), add(scheduler, output=30)
        steps = [scheduler.advance(1000) for _ in range(3)]
        assert [(step.count, step.preempted) for step in steps] == [(1, []), (16, []), (1, [late])]


def test_time_is_steps_plus_prefill():
    timing = Timing(step_seconds=0.02, prefill_seconds_per_token=0.001)
    assert timing.seconds(Step(prefill_tokens=100)) == pytest.approx(0.12)
    assert timing.seconds(Step(count=50)) == pytest.approx(1.0)
