"""A budget is overspent by one request at most, by requests that use all that they may."""

import asyncio
import contextlib
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.e2e.admission.replicas.cluster import budget_of, wait_until_whole
from tests.support import captures
from tests.support.processes import model_block
from tests.support.scripted import hang, http_answer, replay, send
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for, connect, read_response, request_bytes

WINDOW = 200_000  # as the engine reports it
PICTURE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
FREE = 'cost {\nunit = "usd"\ninput_per_mtok = 0\noutput_per_mtok = 0\n}'
PAID = 'cost {\nunit = "usd"\ninput_per_mtok = 10\noutput_per_mtok = 25\n}'


def model(name, upstream, settings):
    """A model with no pool."""
    return f'model "{name}" {{\n{settings}\nupstream "u" {{ base_url = "{upstream.url}" }}\n}}\n'


def uses(prompt, output, before=lambda: time.sleep(0.05)):
    """The recorded answer, with other counts."""
    answer = json.loads(captures.load("chat").response.body)
    answer["usage"] |= {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
    }
    return send(lambda _: before(), http_answer(200, json.dumps(answer).encode()))


def budgeted(replicas, amount, unit="usd"):
    key = replicas[0].new_key()
    budget = {"kind": "key", "name": key["id"], "unit": unit, "max_cost": amount}
    assert replicas[0].admin.put("/admin/budgets", json=budget).is_success
    until(lambda: all(budget_of(each, key) for each in replicas))
    return key


def burst(replicas, key, number, body):
    """Sends them all at once through OpenAI's SDK, and counts the error codes. None is success."""

    async def ask(client):
        try:
            await client.chat.completions.create(**body)
        except openai.APIStatusError as error:
            return error.code

    async def ask_all():
        async with contextlib.AsyncExitStack() as stack:
            clients = [
                await stack.enter_async_context(
                    openai.AsyncOpenAI(base_url=f"{each.url}/v1", api_key=key["key"], max_retries=0)
                )
                for each in replicas
            ]
            return await asyncio.gather(*(ask(clients[n % len(clients)]) for n in range(number)))

    return Counter(asyncio.run(ask_all()))


@pytest.fixture(scope="module")
def site(module_lab, postgres, valkey):  # noqa: F811
    engine, silent, broken = (module_lab.scripted() for _ in range(3))
    listing = json.loads(captures.load("models").response.body)
    listing["data"][0]["max_model_len"] = WINDOW
    engine.gets["/v1/models"] = http_answer(200, json.dumps(listing).encode())
    broken.always(send(http_answer(401, b"{}")))
    settings = "budget_tokens_daily = 1000000000\n" + model_block("pooled", engine.url)
    settings += model("m", engine, PAID) + model("unknown", silent, PAID)
    settings += model("stated", silent, f"{PAID}\ncontext_window = {WINDOW}\nmax_tokens = 100")
    settings += model("free", engine, FREE) + model("unpriced", engine, "")
    settings += model("to-paid", broken, f'{FREE}\nfallbacks = ["m"]')
    settings += model("to-free", broken, 'fallbacks = ["free"]')
    settings += 'limits { stream_keep_alive = "100ms" }\n'
    shared = module_lab.store(postgres) + valkey.block()
    with ThreadPoolExecutor() as threads:
        one, *two = threads.map(module_lab.gateway, [settings, *[settings + shared] * 2])
    wait_until_whole(two)
    return {"one": [one], "two": two}, engine, silent


@pytest.fixture(params=["one", "two"])
def replicas(request, site):
    return site[0][request.param]


@pytest.fixture
def answer(site):
    """Sets what the upstreams answer."""

    def always(script):
        for upstream in site[1:]:
            upstream.always(script)

    always(replay("chat"))
    return always


@pytest.mark.parametrize(
    ("number", "body", "prompt", "output"),
    [
        pytest.param(100, body_for(CHAT, max_tokens=32_000), 33, 32_000, id="a stated limit"),
        pytest.param(12, body_for(CHAT), 33, WINDOW - 33, id="the engine's window"),
        pytest.param(12, body_for(CHAT, model="stated"), 33, WINDOW - 33, id="a stated window"),
        pytest.param(12, body_for(CHAT, model="unknown"), 33, 128_000, id="nothing known"),
        pytest.param(12, body_for(CHAT, n=4, max_tokens=32_000), 33, 128_000, id="choices"),
        pytest.param(12, body_for(CHAT, PICTURE, max_tokens=1), 190_000, 1, id="media"),
        pytest.param(12, body_for(CHAT, "7" * 190_000, max_tokens=1), 190_033, 1, id="digits"),
        pytest.param(12, body_for(CHAT, model="to-paid"), 33, WINDOW - 33, id="a fallback"),
    ],
)
def test_a_burst_overspends_by_less_than_one_request(
    replicas, answer, number, body, prompt, output
):
    answer(uses(prompt, output))
    key, cost = budgeted(replicas, 10), (10 * prompt + 25 * output) / 10**6
    served = burst(replicas, key, number, body)[None]
    assert 10 <= served * cost < 10 + cost
    until(lambda: budget_of(replicas[0], key)["spent"] == pytest.approx(served * cost))


def test_a_budget_in_tokens_is_overspent_by_less_than_one_request(replicas, answer):
    answer(uses(33, 32_000))
    key = budgeted(replicas, 100_000, "tokens")
    codes = burst(replicas, key, 12, body_for(CHAT, model="free", max_tokens=32_000))
    assert codes == {None: 4, "insufficient_quota": 8}


def test_a_daily_cap_is_overspent_by_less_than_one_request(lab):
    upstream = lab.scripted()
    upstream.always(uses(33, 32_000))
    # The released setting still loads, and does not lower a stated limit's hold.
    settings = "budget_usd_daily = 2\nbudget_hold_tokens = 4096\n"
    gateway = lab.gateway(settings + model("m", upstream, PAID))
    codes = burst([gateway], gateway.new_key(), 12, body_for(CHAT, max_tokens=32_000))
    assert codes == {None: 3, "insufficient_quota": 9}


def test_a_large_budget_runs_agents_side_by_side(replicas, answer):
    answer(uses(33, 4, threading.Barrier(40, timeout=20).wait))
    assert burst(replicas, budgeted(replicas, 250), 40, body_for(CHAT)) == {None: 40}


def test_a_small_budget_serves_in_turn_all_that_it_can_pay_for(replicas, answer):
    assert burst(replicas, budgeted(replicas, 1), 20, body_for(CHAT)) == {None: 20}


def test_a_waiting_stream_is_kept_alive_without_a_slot(replicas, answer):
    answer(hang)
    first, last, key = replicas[0], replicas[-1], budgeted(replicas, 1, "gpu_hours")
    request = request_bytes(CHAT, key["key"], body_for(CHAT, model="pooled", stream=True))
    with connect(first, request) as running:
        until(lambda: budget_of(last, key)["held"])
        with connect(last, request) as waiting:
            assert b" 200 " in waiting.recv(65536)
            until(lambda: (last.pool()["inflight"], last.pool()["queued"]) == (1, 0))
            answer(replay("chat-stream"))
            running.close()
            heard = b""
            while b"[DONE]" not in heard and (more := waiting.recv(65536)):
                heard += more
    assert b"[DONE]" in heard
    assert b'"error"' not in heard


def test_keys_take_turns_at_a_budget_that_they_share(site, answer):
    (gateway,), engine, go_on = site[0]["one"], site[1], threading.Event()
    answer(uses(33, 4, lambda: go_on.wait(20)))
    budget = {"kind": "team", "name": "b1", "unit": "usd", "max_cost": 1}
    assert gateway.admin.put("/admin/budgets", json=budget).is_success
    engine.seen.clear()
    with contextlib.ExitStack() as stack:
        connections = []
        for text, number in (("flood", 20), ("other", 1)):
            request = request_bytes(CHAT, key := gateway.new_key("b1")["key"], body_for(CHAT, text))
            connections += [stack.enter_context(connect(gateway, request)) for _ in range(number)]
            gateway.post(CHAT, body_for(CHAT, model="none"), key)  # answered after they arrived
        go_on.set()
        assert {read_response(each)[0] for each in connections} == {200}
    assert [b"other" in seen.body for seen in engine.seen].index(True) <= 3


@pytest.mark.parametrize(
    ("unit", "name", "code"),
    [
        ("usd", "free", None),
        ("usd", "to-free", None),
        ("gpu_hours", "unpriced", None),
        ("usd", "m", "insufficient_quota"),
        ("usd", "to-paid", "upstream_error"),
        ("tokens", "free", "insufficient_quota"),
        ("tokens", "unpriced", "insufficient_quota"),
    ],
)
def test_a_spent_budget_refuses_only_what_it_would_count(replicas, answer, unit, name, code):
    assert burst(replicas, budgeted(replicas, 0, unit), 2, body_for(CHAT, model=name)) == {code: 2}


@pytest.mark.parametrize("running", [0, 12])
def test_replicas_without_valkey_overspend_by_less_than_one_request(
    site,
    answer,
    valkey,  # noqa: F811
    running,
):
    """With 12 running on one replica when Valkey goes, nearly all of the budget is held."""
    two, engine, go_on = site[0]["two"], site[1], threading.Event()
    key, body = budgeted(two, 10), body_for(CHAT, max_tokens=32_000)
    answer(uses(33, 32_000, lambda: go_on.wait(20)))
    engine.seen.clear()
    with ThreadPoolExecutor() as threads:
        earlier = threads.submit(burst, two[:1], key, running, body)
        until(lambda: len(engine.seen) == running)
        time.sleep(0.5)  # replicas report their holds ten times a second
        valkey.stop()
        try:
            until(lambda: all(each.metric("valkey_away") for each in two))
            later = threads.submit(burst, two, key, 30, body)
            time.sleep(1)  # for all that can start to do so
            go_on.set()
            served = earlier.result()[None] + later.result()[None]
        finally:
            go_on.set()
            valkey.start()
    wait_until_whole(two)
    assert 12 <= served <= 13  # of 0.80033 each
