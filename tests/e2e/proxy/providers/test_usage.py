"""What is charged: providers' counts, clients that leave, and answers that are too large."""

import json
import threading
import time
from decimal import Decimal

import pytest

from tests.e2e.proxy.providers.site import APIS, ask, counts
from tests.support.processes import bearer
from tests.support.providers import talk
from tests.support.providers.base import sse
from tests.support.scripted import LAST_CHUNK, SSE_HEAD, chunk, hang, http_answer, send
from tests.support.waiting import until
from tests.support.wire import CHAT, connect, data_of, request_bytes

DONE = b"data: [DONE]\n\n"
USAGE = {
    "prompt_tokens": 90,
    "completion_tokens": 7,
    "prompt_tokens_details": {"cached_tokens": 64},
}


def stream_of(*pieces):
    return send(SSE_HEAD, *(p if callable(p) else chunk(p) for p in pieces), LAST_CHUNK)


def claude_events(start, delta, text="Hi"):
    message = {"id": "m", "type": "message", "role": "assistant", "content": [], "usage": start}
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": delta},
        {"type": "message_stop"},
    ]
    return [sse(event, named=True) for event in events]


def said(text="Hi", finish=None, **members):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish}
    return sse({"id": "c", "choices": [choice], **members})


def charged(site, api, model, **fields):
    key = site.gateway.new_key()
    response = ask(site.gateway, api, model, key["key"], **fields)
    return response, site.gateway.spent_by(key)


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize(
    ("start", "fresh", "read", "prompt"), [((8834, 0), 18, 8831, 8849), ((9, 1), 9, 1, 10)]
)
def test_later_counts_replace_earlier_ones(site, api, start, fresh, read, prompt):
    opening = {"input_tokens": start[0], "cache_read_input_tokens": start[1], "output_tokens": 1}
    delta = {"input_tokens": fresh, "cache_read_input_tokens": read, "output_tokens": 3}
    site.scripted.will(stream_of(*claude_events(opening, delta)))
    assert counts(charged(site, api, "raw-claude", stream=True)[1]) == (prompt, 3, read)


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("hourly", "usd"), [(0, "1.06376125"), (100_000, "1.43876125")])
def test_cache_writes_cost_exactly(site, api, stream, hourly, usd):
    usage = {"input_tokens": 6, "cache_creation_input_tokens": 159_217, "output_tokens": 2745}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": hourly}
    whole = {"content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn", "usage": usage}
    site.scripted.will(
        stream_of(*claude_events(usage, {"output_tokens": 2745}))
        if stream
        else send(http_answer(200, json.dumps(whole).encode()))
    )
    assert Decimal(str(charged(site, api, "raw-claude", stream=stream)[1]["usd"])) == Decimal(usd)


@pytest.mark.parametrize("api", APIS)
def test_text_survives_being_sent_a_byte_at_a_time(site, api):
    data = b"id: 1\n" + b"".join(claude_events({"input_tokens": 1}, {"output_tokens": 3}, "é你好"))
    site.scripted.will(stream_of(*(data[n : n + 1] for n in range(len(data)))))
    text = ask(site.gateway, api, "raw-claude", stream=True).text
    assert ('"é你好"' in text, "id: 1" in text) == (True, False)


def test_an_ollama_tool_turn_ends_as_one(site):
    call = {"function": {"name": "weather", "arguments": {"city": "Paris"}}}
    lines = [
        {"message": {"role": "assistant", "content": "", "tool_calls": [call]}, "done": False},
        {"message": {"role": "assistant", "content": ""}, "done": True, "done_reason": "stop"},
    ]
    site.scripted.will(stream_of(*(json.dumps(line).encode() + b"\n" for line in lines)))
    tools = [talk.tool("messages")]
    events = data_of(ask(site.gateway, "messages", "raw-ollama", tools=tools, stream=True).text)
    assert [e["content_block"]["type"] for e in events if "content_block" in e] == ["tool_use"]
    assert events[-2]["delta"]["stop_reason"] == "tool_use"


@pytest.mark.parametrize("wanted", [False, True])
@pytest.mark.parametrize(
    "ending", [[said("", "stop", usage=USAGE)], [said("", "stop"), said("", usage=USAGE)]]
)
def test_usage_that_comes_with_the_last_choice(site, wanted, ending):
    site.scripted.will(stream_of(said(), *ending, DONE))
    options = {"include_usage": wanted}
    response, row = charged(site, "chat", "raw", stream=True, stream_options=options)
    assert (counts(row), row["estimated"]) == ((90, 7, 64), 0)
    told = [(e["choices"], e["usage"]) for e in data_of(response.text) if "usage" in e]
    assert told == [([], USAGE)] * wanted


def leave(site, model, *, after=lambda: None, **fields):
    """Sends a request, and closes the connection once the upstream has it."""
    key, body = site.gateway.new_key(), talk.hello("chat", model=model, **fields)
    with connect(site.gateway, request_bytes(CHAT, key["key"], body)) as connection:
        until(lambda: site.fakes.get(model, site.scripted).seen)
        if fields.get("stream"):
            connection.recv(1)
        after()
    return key


@pytest.mark.parametrize("kind", ["anthropic", "gemini", "ollama"])
def test_a_translated_stream_that_is_left_is_cancelled_and_charged(site, kind):
    site.fakes[kind].will("stall", after=4 if kind == "anthropic" else 1)
    row = site.gateway.spent_by(leave(site, kind, stream=True))
    assert (row["estimated"], row["prompt_tokens"] > 0, row["completion_tokens"] > 0) == (1, 1, 1)
    until(lambda: site.gateway.metric("upstream_inflight") == 0)


def test_an_upstream_that_bills_it_all_is_read_to_its_usage(site):
    go = threading.Event()
    ending = [said("more", "stop"), sse({"choices": [], "usage": USAGE}), DONE]
    site.scripted.will(stream_of(said(), lambda _: go.wait(30), *ending))
    key = leave(site, "billed", stream=True)
    assert site.gateway.metric("upstream_inflight", model="billed") == 1
    go.set()
    row = site.gateway.spent_by(key)
    assert (counts(row), row["estimated"]) == ((90, 7, 64), 0)


def test_a_stream_that_is_left_is_read_on_only_until_finish_within(site):
    site.scripted.will(stream_of(said(), hang))
    assert site.gateway.spent_by(leave(site, "billed", stream=True))["estimated"] == 1
    assert site.gateway.metric("upstream_inflight") == 0


def test_a_whole_answer_that_is_left_unseen_pays_only_for_its_prompt(site):
    site.fakes["ollama"].will("stall")
    row = site.gateway.spent_by(leave(site, "ollama", after=lambda: time.sleep(0.6)))
    assert (row["estimated"], row["prompt_tokens"] > 0, row["completion_tokens"]) == (1, True, 0)


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_is_too_large_is_the_requests_fault(site, api, stream):
    huge = said("x" * 200_000)
    site.scripted.always(stream_of(huge) if stream else send(http_answer(200, huge[6:])))
    errors = site.gateway.metric("provider_errors_total")
    response, row = charged(site, api, "raw", stream=stream, max_tokens=300)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "response_too_large")
    assert (len(site.scripted.seen), site.gateway.metric("provider_errors_total")) == (1, errors)
    assert (row["estimated"], row["prompt_tokens"] > 0, row["completion_tokens"]) == (1, True, 300)


def test_a_key_sees_its_own_usage_at_once(site):
    key = site.gateway.new_key()["key"]
    for calls in range(3):
        usage = site.gateway.http.get("/v1/usage", headers=bearer(key)).json()["usage"]
        assert usage["calls"] == calls
        ask(site.gateway, "chat", "openai", key)
