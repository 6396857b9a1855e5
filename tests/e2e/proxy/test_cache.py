"""The response cache and shared calls. Team a2 gets masked values back."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import anthropic
import openai
import pytest

from tests.e2e.proxy.guard.scripts import llama_guard, says
from tests.support.exporting import reload
from tests.support.processes import model_block
from tests.support.scripted import SSE_HEAD, chunk, events_of, hang, http_answer, replay, send
from tests.support.waiting import until
from tests.support.wire import (
    CHAT,
    EMBEDDINGS,
    MESSAGES,
    RESPONSES,
    STREAMING,
    body_for,
    connect,
    data_of,
    read_response,
    request_bytes,
)
from tests.unit.proxy.guard.answers import Said, heard

GUARDRAILS = """
guardrail "back" {
  type    = "pii"
  teams   = ["a2"]
  restore = true
  timeout = "60s"
}
guardrail "judge" {
  type    = "llama_guard"
  model   = "llama"
  timeout = "60s"
}
guardrail "lenient" {
  type     = "llama_guard"
  model    = "llama"
  stages   = ["post"]
  on_error = "allow"
  timeout  = "60s"
}
"""
CACHE = "cache { max_entry_bytes = 20000 }\n"


@pytest.fixture(scope="module")
def _parts(module_lab):
    upstream, other, engine = module_lab.scripted(), module_lab.scripted(), module_lab.engine()
    models = model_block("m", upstream.url) + model_block("sim", engine.url)
    models += model_block("first", upstream.url, settings='fallbacks = ["second"]')
    models += model_block("second", other.url)
    models += model_block("llama", other.url, settings='class = "guard"')
    settings = "retries = 0\nhealth { breaker_failures = 1000 }\n"
    return module_lab.gateway(settings + models + CACHE + GUARDRAILS), upstream, other


@pytest.fixture
def other(_parts):
    _parts[2].reset()
    return _parts[2]


def fresh(path=CHAT, text="", **fields):
    return body_for(path, f"{text} {uuid4().hex[:8]}x", **{"temperature": 0} | fields)


def how(gateway, body, key=None, path=CHAT, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    response = gateway.post(path, body, key, named)
    assert response.status_code == 200, response.text
    return response.headers["x-fairgate-cache"]


def spend_it_all(gateway, key):
    budget = {"kind": "key", "name": key["id"], "max_cost": 0.000000001}
    assert gateway.admin.put("/admin/budgets", json=budget).is_success


def held_back(upstream, script=None):
    """The next call is answered once the event is set."""
    go_on = threading.Event()
    upstream.will(send(lambda _: go_on.wait(60), script or replay("chat")))
    return go_on


def arrive(gateway, body, *keys):
    """Sends the request with each key in turn, and waits until it has missed the cache."""
    connections = []
    for key in keys:
        before = gateway.metric("cache_misses_total")
        connections.append(connect(gateway, request_bytes(CHAT, key, body)))
        until(lambda: gateway.metric("cache_misses_total") > before, "the request")  # noqa: B023
    return connections


def statuses(connections):
    with ThreadPoolExecutor(1) as pool:
        found = [status for status, _ in pool.map(read_response, connections)]
    for connection in connections:
        connection.close()
    return found


def test_a_hit_is_the_same_answer_free_and_recorded(gateway, upstream):
    key, body = gateway.new_key(), fresh()
    first = gateway.post(CHAT, body, key["key"])
    charged = gateway.spent_by(key)
    message = body["messages"][0]
    reordered = dict(reversed(body.items())) | {"messages": [dict(reversed(message.items()))]}
    again = gateway.post(CHAT, reordered | {"temperature": 0.0}, key["key"])
    assert [each.headers["x-fairgate-cache"] for each in (first, again)] == ["miss", "hit"]
    assert again.json() == first.json()
    assert len(upstream.seen) == 1
    assert charged["gpu_hours"] > 0
    assert gateway.spent_by(key, 2) == charged | {"requests": 2}


@pytest.mark.parametrize("path", STREAMING)
@pytest.mark.parametrize("streamed_first", [False, True])
def test_streams_fill_it_and_are_served_from_it(gateway, path, streamed_first):
    body, plain = fresh(path, model="sim"), {"cache-control": "no-store"}
    truth = heard(data_of(gateway.post(path, body | {"stream": True}, headers=plain).text))
    assert how(gateway, body | {"stream": streamed_first}, path=path) == "miss"
    streamed, whole = (gateway.post(path, body | {"stream": each}) for each in (True, False))
    assert {each.headers["x-fairgate-cache"] for each in (streamed, whole)} == {"hit"}
    assert heard(data_of(streamed.text)) == truth
    assert truth.text in whole.text
    assert whole.json()["usage"]


def test_the_sdks_read_streams_from_the_cache(gateway):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "weather", "parameters": schema}}
    body = fresh(model="sim", tools=[tool], tool_choice="required")
    hits = gateway.metric("cache_hits_total")
    with openai.OpenAI(base_url=gateway.url + "/v1", api_key=gateway.key()) as client:
        call = client.chat.completions.create(**body).choices[0].message.tool_calls[0]
        with client.chat.completions.stream(**body, stream_options={"include_usage": True}) as s:
            final = s.get_final_completion()
        assert final.choices[0].message.tool_calls[0].function.arguments == call.function.arguments
        assert final.usage.completion_tokens > 0
        said = client.responses.create(**(body := fresh(RESPONSES, model="sim"))).output_text
        with client.responses.stream(**body) as stream:
            assert stream.get_final_response().output_text == said
    with anthropic.Anthropic(base_url=gateway.url, api_key=gateway.key()) as client:
        body = body_for(MESSAGES, model="sim", max_tokens=50, extra_body={"temperature": 0})
        said = client.messages.create(**body).content[0].text
        with client.messages.stream(**body) as stream:
            assert stream.get_final_text() == said
    assert gateway.metric("cache_hits_total") == hits + 3


def test_only_embeddings_and_temperature_zero_are_cached(gateway):
    embed = body_for(EMBEDDINGS, uuid4().hex, model="sim")
    assert [how(gateway, embed, path=EMBEDDINGS) for _ in range(2)] == ["miss", "hit"]
    for fields in ({}, {"temperature": 0.5}, {"metadata": {"temperature": 0}}):
        body = body_for(CHAT, model="sim", **fields)
        assert [how(gateway, body) for _ in range(2)] == ["bypass", "bypass"]


def test_no_cache_refreshes_an_answer_and_no_store_leaves_it(gateway, upstream):
    body = fresh()
    upstream.will(*(says(CHAT, Said(text)) for text in ("old", "new", "secret")))
    assert how(gateway, body) == "miss"
    assert how(gateway, body, cache_control="max-age=0, No-Cache") == "bypass"
    assert how(gateway, body, cache_control="no-store") == "bypass"
    assert gateway.post(CHAT, body).json()["choices"][0]["message"]["content"] == "new"


def test_another_tenant_guardrail_or_setting_is_another_request(gateway, upstream):
    body = fresh()
    assert how(gateway, body) == "miss"
    assert how(gateway, body, gateway.new_key()["key"]) == "hit"
    assert how(gateway, body, gateway.key("b1")) == "miss"
    assert how(gateway, body, gateway.key("a2")) == "miss"
    for change in ({"seed": 1}, {"top_k": 3}, {"max_tokens": 9}, {"model": "sim"}):
        assert how(gateway, body | change) == "miss"


@pytest.mark.parametrize(
    ("script", "stream"),
    [
        (replay("error-chat-validation"), False),
        (send(http_answer(200, b'{"choices":[{"finish_reason":"abort","message":{}}]}')), False),
        (send(SSE_HEAD, *map(chunk, events_of("chat-stream")[:3]), close=True), True),
        (says(CHAT, Said("long " * 5000)), False),
    ],
    ids=["refused", "aborted", "cut short", "too large"],
)
def test_what_is_not_a_whole_answer_is_not_kept(gateway, upstream, script, stream):
    body = fresh()
    upstream.will(script)
    gateway.post(CHAT, body | {"stream": stream})
    assert how(gateway, body) == "miss"


def test_hits_are_served_over_budget_but_not_past_a_rate_limit(gateway, upstream):
    key, body = gateway.new_key(rpm=3), fresh()
    assert how(gateway, body, key["key"]) == "miss"
    gateway.spent_by(key)
    spend_it_all(gateway, key)
    assert gateway.post(CHAT, fresh(), key["key"]).json()["error"]["code"] == "insufficient_quota"
    assert how(gateway, body, key["key"]) == "hit"
    assert gateway.post(CHAT, body, key["key"]).json()["error"]["code"] == "rate_limit_exceeded"


def test_a_team_gets_no_hit_for_a_model_that_it_may_not_use(gateway, upstream):
    assert gateway.admin.post("/admin/teams", json={"name": "narrow", "org": "a"}).is_success
    assert gateway.admin.put("/admin/teams/narrow/models", json={"models": ["sim"]}).is_success
    assert how(gateway, body := fresh()) == "miss"
    assert gateway.post(CHAT, body, gateway.key("narrow")).status_code == 404


def test_a_fallbacks_answer_is_neither_kept_nor_shared(gateway, upstream, other):
    body, key = fresh(model="first"), gateway.key()
    other.always(says(CHAT, Said("from the second")))
    go_on = held_back(upstream, send(http_answer(500, b"{}")))
    leader, follower = arrive(gateway, body, key, key)
    go_on.set()
    with leader, follower:
        assert b"from the second" in read_response(leader)[1]
        assert b"from the second" not in read_response(follower)[1]
    assert "from the second" not in gateway.post(CHAT, body).text


@pytest.mark.parametrize("stream", [False, True])
def test_real_values_never_enter_it(gateway, upstream, stream):
    tag = uuid4().hex[:8] + "x"
    upstream.will(says(CHAT, Said("Mailing [EMAIL_1], not made.up@example.com"), stream))
    for address, outcome in (("ada@example.org", "miss"), ("bob@example.net", "hit")):
        body = body_for(CHAT, f"Mail {address} about {tag}", temperature=0, stream=stream)
        response = gateway.post(CHAT, body, gateway.key("a2"))
        assert response.headers["x-fairgate-cache"] == outcome
        text = heard(data_of(response.text)).text if stream else response.text
        assert f"Mailing {address}, not [EMAIL]" in text


def test_a_hit_calls_no_guard_model_so_it_is_served_over_budget(gateway, upstream, other):
    key, body = gateway.new_key(guardrails=["judge"]), fresh()
    other.always(llama_guard(other))
    assert how(gateway, body, key["key"]) == "miss"
    gateway.spent_by(key, 3)
    spend_it_all(gateway, key)
    assert how(gateway, body, key["key"]) == "hit"
    assert gateway.post(CHAT, fresh(), key["key"]).status_code == 429
    assert len(other.seen) == 2


def test_an_answer_that_could_not_be_checked_is_not_kept(gateway, upstream, other):
    key, body = gateway.new_key(guardrails=["lenient"])["key"], fresh()
    other.always(replay("error-chat-validation"))
    assert gateway.post(CHAT, body, key).headers["x-fairgate-guard"] == "error"
    assert how(gateway, body, key) == "miss"


def test_50_identical_concurrent_requests_make_one_upstream_call_and_one_charge(gateway, upstream):
    alone, key, body = gateway.new_key(), gateway.new_key(), fresh()
    how(gateway, fresh(), alone["key"])
    upstream.reset()
    names = ("cache_misses_total", "coalesced_total", "upstream_flights_total")
    before, go_on = [gateway.metric(name) for name in names], held_back(upstream)
    with ThreadPoolExecutor(50) as pool:
        calls = [pool.submit(gateway.post, CHAT, body, key["key"]) for _ in range(50)]
        until(lambda: gateway.metric(names[0]) == before[0] + 50, "all of them")
        go_on.set()
        answers = [call.result() for call in calls]
    outcomes = sorted(answer.headers["x-fairgate-cache"] for answer in answers)
    assert outcomes == ["coalesced"] * 49 + ["miss"]
    assert len({answer.text for answer in answers}) == len(upstream.seen) == 1
    assert gateway.spent_by(key, 50)["gpu_hours"] == gateway.spent_by(alone)["gpu_hours"] > 0
    assert [gateway.metric(name) - was for name, was in zip(names, before, strict=True)] == [
        50,
        49,
        1,
    ]


def test_the_call_survives_its_first_caller_who_still_pays(gateway, upstream):
    first, second, go_on = gateway.new_key(), gateway.new_key(), held_back(upstream)
    leader, follower = arrive(gateway, fresh(), first["key"], second["key"])
    leader.close()
    assert gateway.metric("inflight") == gateway.metric("upstream_inflight", model="m") == 1
    go_on.set()
    assert statuses([follower]) == [200]
    assert len(upstream.seen) == 1
    assert gateway.spent_by(first)["completion_tokens"] > 0
    assert gateway.spent_by(second)["gpu_hours"] == 0


@pytest.mark.parametrize("order", [1, -1])
def test_the_call_ends_when_all_have_left(gateway, upstream, order):
    upstream.will(hang)
    body = fresh()
    for connection in arrive(gateway, body, *[gateway.key()] * 3)[::order]:
        assert gateway.metric("upstream_inflight", model="m") == 1
        connection.close()
    gateway.assert_nothing_held()
    assert how(gateway, body) == "miss"


def test_the_upstreams_error_is_shared_and_then_forgotten(gateway, upstream):
    body, go_on = fresh(), held_back(upstream, replay("error-chat-validation"))
    connections = arrive(gateway, body, *[gateway.key()] * 3)
    go_on.set()
    assert statuses(connections) == [400] * 3
    assert len(upstream.seen) == 1
    assert how(gateway, body) == "miss"


def test_a_leaders_own_refusal_is_not_shared(gateway, upstream):
    """Its budget is all held by an earlier request, and then spent by it."""
    poor, body = gateway.new_key(), fresh()
    spend_it_all(gateway, poor)
    go_on = held_back(upstream)
    connections = arrive(gateway, fresh(), poor["key"])
    connections += arrive(gateway, body, poor["key"], gateway.key(), gateway.key())
    assert len(upstream.seen) == 1
    go_on.set()
    assert statuses(connections) == [200, 429, 200, 200]
    assert len(upstream.seen) == 2


def test_it_follows_reloads_and_its_ttl(lab):
    upstream = lab.scripted()
    gateway, body = lab.gateway(model_block("m", upstream.url)), body_for(CHAT)
    written = gateway.config.read_text()

    def rewrite(text):
        gateway.config.write_text(text)
        assert reload(gateway)

    assert "x-fairgate-cache" not in gateway.post(CHAT, body).headers
    rewrite(cached := written + "cache { sampled = true }\n")
    assert [how(gateway, body) for _ in range(2)] == ["miss", "hit"]
    rewrite(cached + 'cache_isolation = "org"\n')
    assert how(gateway, body) == "hit"
    rewrite(cached.replace('"served"', '"retrained"'))
    assert how(gateway, body) == "miss"
    rewrite(cached + 'cache_isolation = "key"\n')
    assert [how(gateway, body, gateway.new_key()["key"]) for _ in range(2)] == ["miss", "miss"]
    rewrite(written + 'cache { ttl = "50ms" }\n')
    assert how(gateway, greedy := fresh()) == "miss"
    time.sleep(0.06)
    assert how(gateway, greedy) == "miss"
    rewrite(written)
    assert "x-fairgate-cache" not in gateway.post(CHAT, greedy).headers
    assert gateway.metric("cache_entries") == 0
