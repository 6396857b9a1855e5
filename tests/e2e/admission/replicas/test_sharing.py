"""Three replicas give what one gateway would. The control is three that share only the store."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.admission.replicas.cluster import COST, Cluster, budget_of, by_role, load
from tests.support.processes import bearer, model_block
from tests.support.scripted import hang, replay, send
from tests.support.tool_servers import LEGACY, Agent, Puppet, allow, messages, server_block
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for


@pytest.fixture(scope="module")
def control(module_lab, postgres, valkey):
    return Cluster(module_lab, postgres, [valkey.block() for _ in range(3)])


@pytest.fixture(params=["cluster", "control"])
def three(request):
    """`times` is how often each limit should be granted."""
    chosen = request.getfixturevalue(request.param)
    chosen.upstream.reset()
    chosen.times = 1 if request.param == "cluster" else 3
    return chosen


def test_replicas_share_one_reservation(three, stack):
    three.occupy(stack, three, three[0].key("b1"), 5)
    until(lambda: len(three.priorities()) == 15)
    assert three.priorities().count(0) == 3 * three.times


def test_replicas_share_one_rate_limit(three):
    key = three[0].new_key(rpm=2)["key"]
    answers = [three[n].post(CHAT, body_for(CHAT), key) for n in range(12)]
    assert sum(answer.is_success for answer in answers) == 2 * three.times
    assert answers[1].headers["x-ratelimit-remaining-requests"] == "01"[three.times > 1]
    assert answers[-1].json()["error"]["code"] == "rate_limit_exceeded"
    assert 1 <= int(answers[-1].headers["retry-after"]) <= 30


def test_replicas_share_one_limit_on_requests_in_flight(three):
    key = three[0].new_key(max_inflight=2)["key"]
    codes = three.at_once(key, 9, lambda seen, calls: seen + sum(c.done() for c in calls) == 9)
    assert codes.count(None) == 2 * three.times


def test_replicas_share_one_budget_for_calls_at_once(three):
    key = three[0].new_key()
    three.budget(key, COST)
    codes = three.at_once(key["key"], 9, lambda seen, _: seen >= three.times)
    assert (codes.count(None), codes.count("insufficient_quota")) == (three.times, 9 - three.times)


def test_replicas_share_one_budget_for_calls_in_turn(cluster):
    key = cluster[0].new_key()
    cluster.budget(key, 2 * COST)
    answers = [cluster[n].post(CHAT, body_for(CHAT), key["key"]) for n in range(6)]
    assert [answer.status_code for answer in answers] == [200, 200, 429, 429, 429, 429]
    assert [budget_of(each, key)["spent"] for each in cluster] == [2 * COST] * 3


def test_an_owner_reclaims_from_a_borrower_on_another_replica(cluster, stack):
    holder, lender, owner = by_role(cluster)
    cluster.occupy(stack, [lender], lender.key("b1"), 17)
    until(lambda: all(load(each) == (16, 1) for each in cluster))
    until(lambda: len(cluster.priorities()) == 16)
    cluster.upstream.will(send(hang))  # as an engine does that has no slot
    cluster.occupy(stack, [owner], owner.key("a1"), 1)
    until(lambda: lender.metric("reclaims_total", org="b") == 1)
    until(lambda: (holder.org("a")["inflight"], holder.org("b")["inflight"]) == (1, 15))
    assert cluster.priorities()[-1] == 0


def test_a_revocation_an_allow_list_and_a_budget_reach_all(three):
    """The control keeps what it has cached, for 30 s and for 10 s."""

    def statuses():
        return [
            [r.post(CHAT, body_for(CHAT), key["key"]).status_code for r in three] for key in keys
        ]

    keys = [three[0].new_key() for _ in range(2)]
    assert statuses() == [[200] * 3] * 2
    admin = three[1].admin
    assert admin.delete(f"/admin/keys/{keys[0]['id']}").is_success
    networks = {"kind": "key", "name": keys[1]["id"], "cidrs": ["192.0.2.0/24"]}
    assert admin.put("/admin/allowlists", json=networks).is_success
    if three.times > 1:
        assert statuses() == [[200, 401, 200], [200, 403, 200]]
        return
    until(lambda: statuses() == [[401] * 3, [403] * 3], seconds=5)
    key = three[0].new_key()
    admin.put("/admin/budgets", json={"kind": "key", "name": key["id"], "max_cost": 0})
    until(
        lambda: three[2].http.get("/v1/usage", headers=bearer(key["key"])).json()["budgets"],
        seconds=5,
    )


def test_a_drain_and_its_upstreams_load_are_seen_by_all(cluster, stack):
    def upstreams():
        states = [each.admin.get("/admin/upstreams").json()["upstreams"][0] for each in cluster]
        return {(state["draining"], state["inflight"]) for state in states}

    cluster.occupy(stack, cluster, cluster[0].key(), 1)
    until(lambda: upstreams() == {(False, 3)})
    cluster[1].admin.put("/admin/upstreams/u0/drain")
    until(lambda: upstreams() == {(True, 3)})
    assert cluster[2].post(CHAT, body_for(CHAT)).status_code == 503
    cluster[0].admin.delete("/admin/upstreams/u0/drain")
    until(lambda: upstreams() == {(False, 3)})


def test_a_reload_on_one_replica_changes_the_pool_for_all(cluster):
    replica = by_role(cluster)[1]
    text = replica.config.read_text()
    for capacity in (32, 16):
        replica.config.write_text(text.replace("capacity = 16", f"capacity = {capacity}"))
        replica.process.send_signal(signal.SIGHUP)
        until(lambda c=capacity: all(each.metric("capacity") == c for each in cluster))
    cluster.upstream.always(replay("chat"))
    assert all(each.post(CHAT, body_for(CHAT)).is_success for each in cluster)


def test_tool_calls_are_limited_cancelled_and_withdrawn_on_all(lab, valkey):
    with contextlib.closing(Puppet()) as server:
        settings = f'state_dir = "{lab.path("state")}"\n' + server_block("s", server.url)
        settings += model_block("m", lab.scripted().url)
        with ThreadPoolExecutor() as threads:
            one, other = threads.map(lab.gateway, [settings + valkey.block()] * 2)
        agent = Agent(other.url, one.key())
        allow(one, "a1", "*")
        assert agent.tools()

        key = one.new_key(tpm=1, rpm=100)["key"]
        assert one.post(CHAT, body_for(CHAT), key).is_success
        callers = [Agent(each.url, key, LEGACY) for each in (one, other)]
        assert callers[1].result("s.t")
        assert other.post(CHAT, body_for(CHAT), key).status_code == 429

        server.on["tools/call"], server.seen = lambda _, connection: hang(connection), []
        body, headers = callers[0].compose("tools/call", {"name": "s.t"})
        headers["mcp-session-id"] = "mine"
        notice = {"jsonrpc": "2.0", "method": "notifications/cancelled"}
        notice["params"] = {"requestId": body["id"]}
        with ThreadPoolExecutor() as threads:
            call = threads.submit(callers[1].http.post, "/mcp", json=body, headers=headers)
            until(lambda: server.requests("tools/call"))
            assert callers[0].http.post("/mcp", json=notice, headers=headers).status_code == 202
            assert messages(call.result())[-1]["error"]["data"] == {"code": "cancelled"}

        allow(one, "a1")
        until(lambda: not agent.tools(), seconds=2)  # the list is cached for 5 s
