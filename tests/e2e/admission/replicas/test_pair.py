"""Two replicas with two pools: fallbacks between the pools, and a restart without Valkey."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.e2e.admission.replicas.cluster import COST, ENDLESS, assert_idle, budgets, by_role
from tests.support.processes import model_block
from tests.support.scripted import http_answer, replay, send
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for, connect, request_bytes

REFUSE = http_answer(401, b"{}")  # which is not tried again


@pytest.fixture(scope="module")
def _pair(module_lab, valkey):
    first, spare, state_dir = module_lab.scripted(), module_lab.scripted(), module_lab.path("state")
    settings = f'state_dir = "{state_dir}"\n{valkey.block("2s")}'
    settings += 'pool "spare" { capacity = 4 }'
    settings += model_block("m", first.url, settings='fallbacks = ["spare"]\nfallback_after = "1s"')
    settings += model_block("spare", spare.url, pool="spare")
    with ThreadPoolExecutor() as threads:
        two = list(threads.map(lambda _: module_lab.gateway(settings, pool="capacity = 1"), "ab"))
    return SimpleNamespace(replicas=two, first=first, spare=spare, state_dir=state_dir)


@pytest.fixture
def pair(_pair):
    assert_idle(_pair.replicas)
    _pair.first.reset()
    _pair.spare.reset()
    yield _pair
    assert_idle(_pair.replicas)


def budgeted_key(pair, **limits):
    """With a budget for each model, and one for both."""
    key = pair.replicas[0].new_key("b1", **limits)
    for replica in pair.replicas:
        for model in ("m", "spare", None):
            budget = {"kind": "key", "name": key["id"], "max_cost": 100}
            budget |= {"model": model} if model else {}
            assert replica.admin.put("/admin/budgets", json=budget).is_success
    return key


def amounts(replica, key, what):
    return {b["model"] or "both": b[what] for b in budgets(replica) if b["name"] == key["id"]}


def loads(replica):
    pools = replica.admin.get("/admin/fairshare").json()["pools"]
    return {pool["pool"]: (pool["inflight"], pool["queued"]) for pool in pools}


def assert_served_by_the_fallback(pair, asked, key, slots_in_first):
    """It is watched from the other replica, which knows only what Valkey has been told."""
    other = next(each for each in pair.replicas if each is not asked)
    gate = threading.Event()
    pair.spare.always(send(lambda _: gate.wait(60), replay("chat")))
    with ThreadPoolExecutor() as threads:
        call = threads.submit(asked.post, CHAT, body_for(CHAT), key["key"])
        try:
            until(lambda: loads(other) == {"gpus": (slots_in_first, 0), "spare": (1, 0)})
            until(lambda: pair.spare.seen)
            held = amounts(other, key, "held")
        finally:
            gate.set()
    assert (held["m"], held["both"]) == (0, held["spare"])
    assert held["spare"] > 0
    assert call.result().json()["model"] == "spare"
    assert other.spent_by(key)["gpu_hours"] == COST
    assert amounts(other, key, "spent") == {"m": 0, "spare": COST, "both": COST}


@pytest.mark.parametrize("role", [0, 1], ids=["holder", "other"])
def test_a_fallback_gives_back_the_first_slot_and_hold_and_is_charged_once(pair, role):
    key = budgeted_key(pair, rpm=2, max_inflight=1)
    pair.first.always(send(REFUSE))
    assert_served_by_the_fallback(pair, by_role(pair.replicas)[role], key, 0)
    assert len(pair.first.seen) == 1
    pair.first.reset()
    assert pair.replicas[0].post(CHAT, body_for(CHAT), key["key"]).is_success  # it counted once


def test_a_fallback_leaves_the_queue_of_a_full_pool(pair):
    holder, other = by_role(pair.replicas)
    pair.first.always(ENDLESS)
    with connect(holder, request_bytes(CHAT, holder.key(), body_for(CHAT, stream=True))):
        until(lambda: pair.first.seen)
        assert_served_by_the_fallback(pair, other, budgeted_key(pair), 1)
    assert len(pair.first.seen) == 1


def test_a_fallback_is_settled_although_a_reload_has_brought_a_rate_limit(pair):
    asked, key = pair.replicas[0], pair.replicas[0].new_key()
    text = asked.config.read_text()

    def reload(setting):
        done = asked.metric("reloads_total", outcome="ok")
        asked.config.write_text(setting + text)
        asked.process.send_signal(signal.SIGHUP)
        until(lambda: asked.metric("reloads_total", outcome="ok") > done)

    pair.first.will(send(lambda _: reload("rate_limit_rpm = 1000"), REFUSE))
    assert asked.post(CHAT, body_for(CHAT), key["key"]).json()["model"] == "spare"
    reload("")
    assert asked.spent_by(key)["gpu_hours"] == COST


def test_a_replica_that_restarts_while_valkey_is_away_takes_its_old_part(pair, valkey):
    restarted, other = pair.replicas
    key, text = other.new_key(rpm=4)["key"], restarted.config.read_text()
    restarted.config.write_text(text.replace('timeout = "2s"', 'timeout = "300ms"'))
    for place in pair.state_dir.glob("replicas/*"):
        until(lambda p=place: p.read_text().count("since") == 2)
    valkey.stop()
    try:
        restarted.kill()
        restarted.start()
        away = {"status": "degraded", "valkey": "away", "replicas": 2}
        assert [each.http.get("/healthz").json() for each in pair.replicas] == [away, away]
        answers = [restarted.post(CHAT, body_for(CHAT), key).status_code for _ in range(3)]
        assert answers == [200, 200, 429]
    finally:
        valkey.start()
