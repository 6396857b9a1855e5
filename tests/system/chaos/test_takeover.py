"""Slots, holds and budgets, counted one by one while replicas and Valkey die and return."""

import contextlib
import signal

from tests.e2e.admission.replicas.cluster import COST, budget_of, by_role, load
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for


def test_the_holder_is_killed(cluster, stack):
    holder, one, other = by_role(cluster)
    key = one.new_key("b1", max_inflight=20)
    cluster.budget(key, 100)
    cluster.occupy(stack, [holder, one], key["key"], 8)
    until(lambda: load(other) == (16, 0))
    held = budget_of(other, key)["held"]
    cluster.occupy(stack, [other], key["key"], 4)
    until(lambda: load(other) == (16, 4))
    holder.kill()
    until(lambda: load(one) == load(other) == (12, 0))
    until(lambda: round(budget_of(other, key)["held"] / held, 6) == 12 / 16)
    cluster.occupy(stack, [one], key["key"], 8)  # the dead one's eight no longer count
    until(lambda: load(other) == (16, 4))
    stack.close()
    holder.start()


def test_a_paused_holder_grants_nothing_when_it_wakes(cluster, stack):
    holder, one, other = by_role(cluster)
    key = one.key("b1")
    with contextlib.ExitStack() as first:
        cluster.occupy(first, [one], key, 16)
        until(lambda: len(cluster.priorities()) == 16)
        cluster.occupy(stack, [holder], key, 2)
        until(lambda: load(one) == (16, 2))
        holder.process.send_signal(signal.SIGSTOP)
    # It will wake to letters which say that the pool is empty.
    try:
        cluster.occupy(stack, [other], key, 16)
        until(lambda: len(cluster.priorities()) == 32)
    finally:
        holder.process.send_signal(signal.SIGCONT)
    until(lambda: holder.metric("valkey_gaps_total") and load(other) == load(holder) == (16, 2))
    assert (len(cluster.priorities()), holder.metric("pool_lease")) == (32, 0)


def test_valkey_is_restarted(cluster, stack, valkey):
    key, revoked = cluster[0].new_key(), cluster[0].new_key()
    cluster.budget(key, 6 * COST)
    assert cluster[1].post(CHAT, body_for(CHAT), revoked["key"]).is_success
    valkey.stop()
    try:
        away = {"status": "degraded", "valkey": "away", "replicas": 3}
        until(lambda: all(each.http.get("/healthz").json() == away for each in cluster))
        assert [each.metric("valkey_away") for each in cluster] == [1, 1, 1]
        answers = [cluster[n].post(CHAT, body_for(CHAT), key["key"]) for n in range(12)]
        # Each hold is above a replica's part, so only the first replica serves: its third.
        assert sorted(answer.status_code for answer in answers) == [200] * 2 + [429] * 10
        cluster[0].admin.delete(f"/admin/keys/{revoked['id']}")
        until(
            lambda: cluster[1].post(CHAT, body_for(CHAT), revoked["key"]).status_code == 401,
            seconds=10,
        )
        cluster.upstream.reset()
        cluster.occupy(stack, cluster, cluster[0].key("b1"), 7)
        until(lambda: sorted(map(load, cluster)) == [(5, 2), (5, 2), (6, 1)])
    finally:
        valkey.start()
    until(
        lambda: all(load(each) == (16, 5) for each in cluster) and len(cluster.priorities()) == 16
    )
    assert cluster.priorities().count(0) == 3
    assert [budget_of(each, key)["spent"] for each in cluster] == [2 * COST] * 3
