from collections import Counter
from itertools import repeat
from random import Random

import pytest

from fairgate.admission.fairshare.fleet import prefix_hashes
from fairgate.admission.fairshare.messages import MAX_REQUEUES
from fairgate.admission.fairshare.scheduler import Scheduler
from fairgate.toolkit.replay import engine
from fairgate.toolkit.replay.cluster import Hardware
from fairgate.toolkit.replay.history import slots, utilisation
from fairgate.toolkit.replay.run import replay, routing_prefix
from fairgate.toolkit.replay.workload import Client, Request, Tenant
from tests.bench.fairness import workloads
from tests.bench.fairness.setting import LARGE, SMALL, cluster

# In a pool of one slot, that slot is the large organisation's.
OWNER, BORROWER = Tenant(LARGE), Tenant(SMALL)
MINUTE = Request(0.0, 1000, 3000)


def run(pool, *clients):
    return replay(pool, clients).outcomes


def test_a_lone_request_takes_its_prefill_and_a_step_a_token_and_is_charged():
    pool = cluster(4, 1)
    scheduler = Scheduler(pool.policy)
    client = Client(OWNER, "key", [Request(2.0, 10_000, 100)])
    (only,) = replay(pool, [client], scheduler=scheduler).outcomes
    assert only.wait == pytest.approx(10_000 / 50_000 + 2 * 0.02)  # two chunks
    assert only.ended == pytest.approx(only.first_token + 99 * 0.02)
    assert (only.fate, only.queued, only.running) == ("answered", (), ((2.0, only.ended),))
    assert only.usage == pytest.approx((10_000 * 0.015 + 100 * 0.12) / 1e6)
    assert scheduler.state(only.ended).orgs[0].usage == only.usage


def test_a_closed_loop_waits_for_its_answer_and_stops_on_time():
    requests = repeat(Request(0.5, 1000, 49))
    client = Client(OWNER, "key", requests, closed_loop=True, start=10, until=14)
    arrivals = [each.arrived for each in run(cluster(4, 1), client)]
    assert arrivals == pytest.approx([10.5, 12.0, 13.5])


def test_each_refusal_has_its_cause_and_frees_what_it_held():
    pool = cluster(1, 1, max_wait=5.0, max_waiting=1, hardware=Hardware(kv_tokens=8192))
    requests = [Request(0, 9000, 1), MINUTE, MINUTE, MINUTE, Request(100, 10, 0)]
    outcomes = run(pool, Client(OWNER, "key", requests))
    fates = ["too_large", "answered", "queue_timeout", "queue_full", "answered"]
    assert [each.fate for each in outcomes] == fates
    assert outcomes[2].queued == ((0, 5),)
    assert [bool(each.usage) for each in outcomes] == [fate == "answered" for fate in fates]


def test_an_engine_with_the_class_pauses_the_borrower_and_a_stock_one_does_not():
    clients = Client(BORROWER, "key", [MINUTE]), Client(OWNER, "key", [Request(10, 100, 250)])
    borrower, owner = run(cluster(1, 1), *clients)
    assert owner.wait < 0.05
    assert (borrower.fate, borrower.borrowed, borrower.reclaims) == ("answered", True, 1)
    assert borrower.longest_pause == pytest.approx(5, abs=0.05)
    borrower, owner = run(cluster(1, 1, hardware=Hardware(stock=True)), *clients)
    assert (borrower.fate, owner.wait) == ("cut_off", pytest.approx(5.25, abs=0.3))
    borrower, owner = run(cluster(1, 1, hardware=Hardware(stock=True), reclaim="engine"), *clients)
    assert owner.wait == pytest.approx(50, abs=0.1)


def test_work_that_is_recomputed_is_not_utilisation():
    # The owner needs the whole cache, so the borrower reads its 50,000 tokens again: 1 s.
    pool = cluster(1, 1, hardware=Hardware(kv_tokens=51_200))
    borrower = Client(BORROWER, "key", [Request(0, 50_000, 200)])
    history = replay(pool, [borrower, Client(OWNER, "key", [Request(2, 51_000, 10)])])
    whole = (0, history.end)
    assert slots(history.outcomes).area([whole]) == pytest.approx(history.end)
    assert history.end * (1 - utilisation(history, whole)) == pytest.approx(1.12, abs=0.02)


def cancelled(returns, *, stream):
    owner = Client(OWNER, "key", [Request(10 + 20 * n, 100, 10) for n in range(returns)])
    pool = cluster(1, 1, reclaim="cancel", reclaim_grace=2.0)
    return replay(pool, [Client(BORROWER, "key", [MINUTE], stream=stream), owner])


def test_a_cancelled_stream_fails_and_pays_for_what_it_got():
    borrower, owner = cancelled(1, stream=True).outcomes
    assert (borrower.fate, borrower.ended, borrower.running) == ("cut_off", 12, ())
    assert borrower.usage == pytest.approx((1000 * 0.015 + 600 * 0.12) / 1e6, rel=0.01)
    assert owner.wait == pytest.approx(2, abs=0.05)


def test_a_cancelled_request_without_content_runs_again_as_often_as_on_the_server():
    history = cancelled(MAX_REQUEUES, stream=False)
    borrower = history.outcomes[0]
    assert (borrower.fate, len(borrower.discarded)) == ("answered", MAX_REQUEUES)
    assert borrower.usage == pytest.approx((1000 * 0.015 + 3000 * 0.12) / 1e6)
    assert utilisation(history, (0, 50)) < 0.02
    borrower = cancelled(MAX_REQUEUES + 1, stream=False).outcomes[0]
    assert (borrower.fate, borrower.usage) == ("cut_off", 0)


def test_upstreams_that_are_down_get_nothing_and_take_their_slots_along():
    history = replay(cluster(32, 4, down=2), [Client(OWNER, "key", [MINUTE] * 32)])
    assert (history.capacity, history.reserved) == (16, {LARGE: 13, SMALL: 3})
    assert Counter(each.engine for each in history.outcomes) == {"http://n2": 16, "http://n3": 16}


@pytest.mark.parametrize(
    ("tenant", "corpus", "cached"), [(OWNER, 0, 1024), (OWNER, 1, 0), (BORROWER, 0, 0)]
)
def test_a_prefix_is_shared_only_within_a_salt_and_a_corpus(tenant, corpus, cached):
    first = Client(OWNER, "key", [Request(0, 2000, 1, (1, 2, 3))])
    second = Client(tenant, "other", [Request(5, 2000, 1, (1, 2, 4))], corpus=corpus)
    assert run(cluster(16, 1), first, second)[1].cached_tokens == cached


def test_routing_hashes_agree_as_far_as_the_blocks_do():
    one = routing_prefix("salt", Request(0, 9000, 1, (1, 2, 3, 4)), serial=1)
    other = routing_prefix("salt", Request(0, 9000, 1, (1, 2, 3, 4)), serial=2)
    assert len(one) == len(prefix_hashes("salt", bytes(9000 * 4)))
    assert len(set(one) & set(other)) == len(prefix_hashes("salt", bytes(4 * 512 * 4)))


def crowd():
    clients = [
        Client(tenant, f"{n}", kind(Random(n)), closed_loop=True, start=n / 7, until=40)
        for tenant, kind in ((OWNER, workloads.thinker), (BORROWER, workloads.long_answers))
        for n in range(8)
    ]
    outcomes = run(cluster(8, 2, hardware=Hardware(kv_tokens=10_240)), *clients)
    assert any(each.reclaims for each in outcomes)
    return [time for each in outcomes for time in (each.first_token, each.ended)]


def test_a_replay_repeats_exactly():
    assert crowd() == crowd()


def test_sleeping_through_steps_changes_nothing(monkeypatch):
    skipping = crowd()
    monkeypatch.setattr(engine.Scheduler, "quiet_steps", lambda self, limit: 0)
    assert crowd() == pytest.approx(skipping)


def test_a_long_conversation_stays_put_while_new_ones_with_its_opening_spread():
    opening = tuple(range(20))

    def turn(at, own):
        return Request(at, 512 * (len(opening) + len(own)), 1, (*opening, *own))

    talk = [turn(10 * n + 5, range(100, 104 + 4 * n)) for n in range(30)]
    fresh = [turn(10 * n, range(1000 + 10 * n, 1004 + 10 * n)) for n in range(30)]
    outcomes = run(cluster(64, 4), Client(OWNER, "talk", talk), Client(OWNER, "fresh", fresh))
    used = Counter(key for key, _ in {(each.client.key, each.engine) for each in outcomes})
    assert used == {"talk": 1, "fresh": 4}
