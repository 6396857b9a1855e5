"""Which engine gets a request, and which borrower is closed for an owner."""

from collections import Counter

from fairgate.admission.fairshare import fleet as prefixes
from fairgate.admission.fairshare.fleet import PrefixMemory, prefix_hashes
from tests.support.pool import Pool

HISTORY = b"".join(b"turn %d of a conversation. " % n for n in range(400))
PREFIX = prefix_hashes("salt", HISTORY)


def test_a_longer_prompt_extends_the_hashes_and_another_salt_shares_none():
    assert prefix_hashes("salt", HISTORY + b"x" * 5000)[: len(PREFIX)] == PREFIX
    assert not set(prefix_hashes("other", HISTORY)) & set(PREFIX)
    assert len(prefix_hashes("salt", bytes(32 * 2**20))) < 200


def test_prefix_memory_is_bounded_and_forgets_from_the_end(monkeypatch):
    monkeypatch.setattr(prefixes, "MAX_REMEMBERED_BLOCKS", 5)
    memory = PrefixMemory()
    memory.remember((1, 2, 3, 4))
    memory.remember((7, 8, 9))
    assert (memory.match((1, 2, 3, 4)), memory.match((7, 8, 0)), memory.match(())) == (2, 2, 0)


def test_a_conversation_stays_on_its_engine_until_that_is_clearly_busier():
    pool = Pool(400, {"a": "1"}, engines="wxyz")
    engines = [pool.engine(request) for request in pool.many(4, "a", prefix=PREFIX)]
    assert engines[1:3] == engines[:1] * 2
    assert engines[3] != engines[0]  # 3 is above 1.25 x 0.75 + 2


def test_load_follows_stated_capacities():
    pool = Pool(40, {"a": "1"}, engines={"big": 30, "small": 10})
    assert Counter(map(pool.engine, pool.many(20, "a"))) == {"big": 15, "small": 5}


def test_an_owner_goes_where_a_borrower_runs_before_where_its_prefix_is():
    pool = Pool(4, {"a": "1"}, engines="xy")
    pool.leave(pool.ask("a", engines=("x", "y"), prefix=PREFIX))
    pool.sleep(1)
    pool.many(2, "a", engines=("x",))
    pool.many(2, "guest")
    assert pool.engine(pool.ask("a", prefix=PREFIX)) == "y"


def test_a_retry_avoids_what_it_tried_and_keeps_its_place_in_the_share():
    pool = Pool(engines="xyz")
    request = pool.ask("b")
    others = {"x", "y", "z"} - {pool.engine(request)}
    pool.scheduler.cool(min(others), pool.now + 5)
    moved = pool.scheduler.move(pool.asks[request], [pool.engine(request)], pool.now)
    assert (moved.engine, moved.priority, pool.state().inflight) == (max(others), 0, 1)


def cancelling(capacity, **settings):
    return Pool(capacity, {"a": "1"}, cancel_after=5, **settings)


def test_a_borrower_is_closed_only_after_the_grace_and_only_one_for_each_owner():
    pool = cancelling(4)
    borrowers = pool.many(4, "guest")
    pool.many(2, "a")
    pool.sleep(4.9)
    assert not pool.reclaimed
    pool.sleep(100)
    assert [grant.id for grant in pool.reclaimed] == [borrowers[3], borrowers[2]]


def test_nobody_is_closed_if_a_slot_frees_in_time_or_the_owner_is_served_anyway():
    pool = cancelling(4)
    borrowers = pool.many(4, "guest")
    _, served = pool.many(2, "a")
    pool.scheduler.answering(pool.asks[served])
    pool.leave(borrowers[0])
    pool.leave(borrowers[1])
    pool.sleep(100)
    assert not pool.reclaimed


def test_the_victim_runs_on_the_owners_engine():
    pool = cancelling(4, engines="xy")
    pool.many(4, "guest")
    owner = pool.ask("a")
    pool.sleep(5)
    assert [grant.engine for grant in pool.reclaimed] == [pool.engine(owner)]


def test_the_victim_is_really_running_and_if_possible_has_sent_nothing():
    pool = cancelling(3, overcommit=2)
    whole = pool.ask("guest")
    answering, silent, _queued = pool.many(3, "guest", stream=True)
    pool.scheduler.answering(pool.asks[answering])
    pool.many(3, "a")
    pool.sleep(5)
    assert [grant.id for grant in pool.reclaimed] == [whole, answering, silent]


def test_with_reclaim_in_the_engine_the_gateway_closes_nobody():
    pool = Pool()
    pool.many(16, "b")
    pool.many(13, "a")
    assert pool.scheduler.next_deadline() is None
