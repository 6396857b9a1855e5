"""What the scheduler makes of engines' readings: evidence for "auto", ranks, and who has what."""

from collections import Counter

import pytest

from fairgate.admission.fairshare.messages import READING_SECONDS, Gauges, Reading, Use
from tests.support.pool import Pool


def borrowed(*, stream=True, **settings):
    """A pool of 4 under "auto", with a guest in every slot."""
    pool = Pool(4, {"a": "1"}, evidence_after=5, **settings)
    pool.observe("e", gauges(0))
    borrowers = pool.many(4, "guest", stream=stream)
    for each in borrowers if stream else ():
        pool.scheduler.progress(pool.asks[each], flowing=True)
    return pool, borrowers


def gauges(waiting, preemptions=0):
    return Reading(gauges=(Gauges(waiting, preemptions),))


def read_for(pool, seconds, reading):
    for _ in range(int(seconds / READING_SECONDS)):
        pool.sleep(READING_SECONDS)
        pool.observe("e", reading)
    return len(pool.reclaimed)


@pytest.mark.parametrize("owner_streams", [True, False])
@pytest.mark.parametrize("borrowers_stream", [True, False])
def test_an_owner_in_the_engines_queue_gets_one_slot_after_the_grace(
    borrowers_stream, owner_streams
):
    pool, _ = borrowed(stream=borrowers_stream)
    pool.ask("a", stream=owner_streams, size=10**6)
    assert read_for(pool, 4.5, gauges(1)) == 0
    assert read_for(pool, 0.5, gauges(1)) == 1
    assert read_for(pool, 60, gauges(1)) == 1


@pytest.mark.parametrize(
    "reading",
    [gauges(0), Reading(has_rules=True), Reading(failed=True)],
    ids=["the engine has more slots", "the class is on", "the engine is down"],
)
def test_an_owners_silence_is_no_evidence(reading):
    pool, _ = borrowed()
    pool.ask("a", stream=True)
    assert read_for(pool, 60, reading) == 0


def test_without_readings_nobody_is_cancelled():
    pool, _ = borrowed()
    pool.ask("a", stream=True)
    pool.sleep(60)
    assert not pool.reclaimed


def test_one_reading_alone_is_no_evidence():
    pool, _ = borrowed()
    pool.ask("a")
    assert [read_for(pool, *each) for each in [(9, gauges(0)), (0.5, gauges(1))]] == [0, 0]


def test_a_stream_that_the_released_class_has_paused_explains_the_queue():
    pool, borrowers = borrowed()
    pool.ask("a")
    pool.scheduler.progress(pool.asks[borrowers[-1]], flowing=False)
    assert read_for(pool, 60, gauges(1)) == 0
    assert (pool.state("guest").inflight, pool.state("guest").paused) == (4, 1)


def test_a_counted_preemption_explains_the_queue_where_borrowers_do_not_stream():
    pool, _ = borrowed(stream=False)
    pool.ask("a")
    assert read_for(pool, 60, gauges(1, preemptions=1)) == 0


def test_an_overcommitted_borrower_explains_the_queue():
    pool, _ = borrowed(overcommit=2)
    pool.ask("guest")
    pool.ask("a")
    assert [read_for(pool, 10, gauges(waiting)) for waiting in (1, 2)] == [0, 1]


def test_a_later_owner_in_the_queue_has_its_own_grace():
    pool, _ = borrowed()
    pool.ask("a")
    read_for(pool, 10, gauges(0))
    pool.ask("a")
    assert read_for(pool, 4.5, gauges(1)) == 0


@pytest.mark.parametrize(
    ("owner", "seconds"),
    [({"stream": True, "size": 200}, 6), ({"stream": True, "size": 8000}, 25.5), ({}, None)],
)
def test_without_gauges_a_stream_must_be_silent_for_longer_than_its_prompt_takes(owner, seconds):
    pool, _ = borrowed()
    pool.ask("a", **owner)
    assert read_for(pool, (seconds or 600) - 0.5, Reading()) == 0
    assert read_for(pool, 0.5, Reading()) == bool(seconds)


@pytest.mark.parametrize("mode", ["evidence_after", "cancel_after"])
def test_a_reload_does_not_restart_an_owners_grace(mode):
    pool = Pool(4, {"a": "1"}, **{mode: 5})
    pool.many(4, "guest")
    pool.ask("a")
    for _ in range(4):
        assert read_for(pool, 1, gauges(1)) == 0
        pool.configure()
    assert read_for(pool, 1, gauges(1)) == 1


@pytest.mark.parametrize("mode", ["evidence_after", "cancel_after"])
def test_a_reload_does_not_forget_that_an_owner_has_passed_a_queued_borrower(mode):
    pool = Pool(4, {"a": "1"}, overcommit=1.25, **{mode: 5})
    first, *_ = pool.many(5, "guest")
    pool.ask("a")
    pool.leave(first)
    pool.configure()
    assert read_for(pool, 60, gauges(1)) == 0


def packed_borrower():
    """A pool of 4 whose last slot went to the first of a borrower's four sequences."""
    pool = Pool(4, {"a": "1"}, evidence_after=5)
    singles = pool.many(3, "guest")
    packed = pool.ask("guest", weight=4)
    pool.ask("a")
    return pool, singles[0], packed


def test_a_borrowers_waiting_sequences_are_not_taken_for_an_owner_that_runs():
    pool, single, _ = packed_borrower()
    pool.leave(single)
    assert read_for(pool, 60, gauges(3)) == 0


def test_one_borrower_is_cancelled_for_one_owner_however_many_sequences_wait_behind_it():
    pool, _, packed = packed_borrower()
    pool.scheduler.answering(pool.asks[packed])  # which makes the others better victims
    assert read_for(pool, 5, gauges(4)) == 1


@pytest.mark.parametrize("first_streams", [True, False])
def test_no_borrower_is_cancelled_for_an_owner_that_found_an_uncounted_slot(first_streams):
    pool, _ = borrowed()
    first = pool.ask("a", stream=first_streams)
    if first_streams:
        pool.scheduler.progress(pool.asks[first], flowing=True)
    pool.ask("a")
    assert read_for(pool, 5, gauges(1)) == 1
    assert read_for(pool, 60, gauges(0)) == 1


@pytest.mark.parametrize("weights", [[1, 1, 1], [3], [2, 1]])
def test_owners_that_come_at_once_get_a_slot_for_each_sequence(weights):
    pool, _ = borrowed()
    for weight in weights:
        pool.ask("a", weight=weight)
    assert read_for(pool, 5, gauges(3)) == 3
    assert read_for(pool, 60, gauges(0)) == 3


def test_an_owner_of_several_sequences_gets_the_borrowed_slots_although_they_are_too_few():
    pool = Pool(8, {"a": "1"}, engines=("e", "f"), evidence_after=5)
    pool.many(2, "a")
    pool.many(6, "guest")
    assert pool.engine(pool.ask("a", weight=4)) == "e"
    assert read_for(pool, 5, gauges(4)) == 3


@pytest.mark.parametrize("reload", [False, True])
def test_a_request_larger_than_its_reservation_gets_the_reserved_slots_and_no_more(reload):
    pool = Pool(evidence_after=5)
    pool.many(16, "guest")
    pool.ask("b", weight=5)
    assert read_for(pool, 4.5, gauges(5)) == 0
    if reload:
        pool.configure()
    assert read_for(pool, 0.5, gauges(5)) == 3
    assert read_for(pool, 60, gauges(2)) == 3


def test_nobody_is_cancelled_for_the_sequences_beyond_a_reservation():
    pool = Pool(evidence_after=5)
    pool.many(16, "guest")
    pool.ask("b", weight=5)
    assert read_for(pool, 60, gauges(2)) == 0


def test_a_borrower_that_is_promoted_in_the_engines_queue_gets_its_reserved_slot():
    pool = Pool(4, {"a": "0.25"}, overcommit=2, evidence_after=5)
    pool.many(4, "guest")
    owner, _ = pool.many(2, "a")
    pool.leave(owner)
    assert read_for(pool, 5, gauges(1)) == 1


def test_an_owner_goes_to_the_rank_where_a_borrower_runs():
    pool = Pool(4, {"a": "1"})
    pool.observe("e", Reading(ranks=2))
    first = pool.many(4, "a")
    assert Counter(pool.running[each].rank for each in first) == {0: 2, 1: 2}
    for each in first:
        if pool.running[each].rank == 1:
            pool.leave(each)
    pool.sleep(1)
    guests, owners = pool.many(2, "guest"), pool.many(2, "a")
    assert [pool.running[each].rank for each in guests + owners] == [1] * 4
    assert {pool.running[each].reserved for each in owners} == {2}


def test_the_victim_is_on_the_owners_rank():
    pool = Pool(4, {"a": "1"}, evidence_after=5)
    pool.observe("e", Reading(ranks=2))
    pool.many(4, "guest")
    rank = pool.running[pool.ask("a")].rank
    read_for(pool, 6, Reading(2, gauges=tuple(Gauges(each == rank, 0) for each in range(2))))
    assert [grant.rank for grant in pool.reclaimed] == [rank]


def test_an_engine_that_comes_back_with_one_rank_is_asked_for_none():
    pool = Pool(4, {"a": "1"})
    pool.observe("e", Reading(ranks=2))
    before = pool.many(2, "a")
    pool.observe("e", Reading())
    assert pool.running[pool.ask("a")].rank is None
    for each in before:
        pool.leave(each)
    assert pool.state().inflight == 1


def test_reports_are_weighed_by_their_engines_and_expire():
    pool = Pool(engines={"big": 12, "small": 4})
    pool.many(5, "b")
    assert (pool.state("b").step_time_part, pool.state("b").kv_part) == (None, None)
    pool.observe("big", Reading(has_rules=True, orgs={"a": Use(0, 6, 0.5), "b": Use(1, 1, 0.2)}))
    pool.observe("small", Reading(has_rules=True, orgs={"b": Use(1, 3, 1.0)}))
    b = pool.state("b")
    assert (b.paused, b.step_time_part, b.kv_part) == pytest.approx((2, 0.4, 0.4))
    pool.sleep(31)
    assert (pool.state("b").paused, pool.state("b").kv_part) == (0, None)
