"""The bill of a request that ends early, and the answer that is assembled to make it true."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.e2e.proxy.providers.site import allow
from tests.support import captures
from tests.support.processes import model_block
from tests.support.scripted import LAST_CHUNK, SSE_HEAD, chunk, events_of, hang, replay, send
from tests.support.waiting import until
from tests.support.wire import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RECORDED,
    RESPONSES,
    STREAMING,
    body_for,
    connect,
    request_bytes,
    without_ids,
)

TEN_TOKENS = " The queue is empty, so the shop opens early"


def counts(row):
    return row["prompt_tokens"], row["completion_tokens"]


def sse(**event):
    return b"data: %b\n\n" % json.dumps(event, separators=(",", ":")).encode()


def chat_text(text):
    """A recorded event, with another text."""
    return events_of(RECORDED[CHAT])[1].replace(b"Hello", text)


@pytest.mark.parametrize("path", STREAMING)
def test_an_assembled_answer_is_the_recorded_whole_one(gateway, upstream, path):
    whole = captures.load(RECORDED[path].partition("-")[0])
    upstream.will(replay(RECORDED[path]))
    answer = gateway.post(path, whole.request.json() | {"model": "scripted"}).json()
    assert upstream.seen[0].json()["stream"] is True
    expected = json.loads(whole.response.body) | {"model": "scripted"}
    assert json.dumps(without_ids(answer)) == json.dumps(without_ids(expected))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
        (COMPLETIONS, {"logprobs": 0}),
        (COMPLETIONS, {"echo": True}),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": {}}}}),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}),
    ],
)
def test_an_answer_that_a_stream_could_change_is_asked_for_whole(gateway, upstream, path, fields):
    upstream.will(replay(RECORDED[path].partition("-")[0]))
    assert gateway.post(path, body_for(path, model="scripted", **fields)).is_success
    assert "stream" not in upstream.seen[0].json()


def test_an_error_in_the_stream_keeps_its_status(gateway, upstream):
    upstream.will(replay("error-chat-stream-in-band"))
    response = gateway.post(CHAT, body_for(CHAT, model="scripted"))
    assert (response.status_code, len(upstream.seen)) == (400, 1)
    assert "out-of-vocab" in response.json()["error"]["message"]


def test_a_broken_stream_is_tried_again_and_charged_once(gateway, upstream):
    key, events = gateway.new_key(), events_of(RECORDED[CHAT])
    upstream.will(send(SSE_HEAD, *map(chunk, events[:3]), close=True), replay(RECORDED[CHAT]))
    answer = gateway.post(CHAT, body_for(CHAT, model="scripted"), key["key"]).json()
    assert answer["choices"][0]["message"]["content"] == "Hello! I'm"
    assert counts(gateway.spent_by(key)) == (33, 4)


def test_the_size_limit_is_on_the_answer_and_not_on_its_events(gateway, upstream):
    opening, *_, last, usage, done = events_of(RECORDED[CHAT])
    many = opening + chat_text(rb"a\"\\") * 10_000 + last + usage + done
    endless = opening + chat_text(b"a" * 1000) * 2500
    upstream.will(send(SSE_HEAD, chunk(many), LAST_CHUNK), send(SSE_HEAD, chunk(endless), hang))
    body = body_for(CHAT, model="scripted")
    answer = gateway.post(CHAT, body).json()
    assert answer["choices"][0]["message"]["content"] == 'a"\\' * 10_000 + "'m"
    assert gateway.post(CHAT, body).json()["error"]["code"] == "response_too_large"


def test_requests_that_time_out_in_the_engines_queue_are_free(lab):
    engine = lab.engine("--slots=1")
    gateway = lab.gateway(model_block("m", engine.url))
    key = gateway.new_key()
    sdk = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key["key"], max_retries=0, timeout=1)

    def wait_in_vain(_):
        with pytest.raises(openai.APITimeoutError):
            sdk.chat.completions.create(**body_for(CHAT))

    busy = request_bytes(CHAT, gateway.key(), body_for(CHAT, "[tokens=90000]"))
    with sdk, connect(gateway, busy), ThreadPoolExecutor(4) as threads:
        until(lambda: engine.state()["running"], "the engine to be busy")
        list(threads.map(wait_in_vain, range(4)))
        assert counts(gateway.spent_by(key, requests=4)) == (0, 0)


@pytest.mark.parametrize(
    ("path", "events"), [(CHAT, 4), (COMPLETIONS, 3), (MESSAGES, 5), (RESPONSES, 7)]
)
def test_a_paused_whole_answer_pays_for_what_was_written(gateway, upstream, path, events):
    key, sent = gateway.new_key(), threading.Event()
    written = map(chunk, events_of(RECORDED[path])[:events])
    upstream.will(send(SSE_HEAD, *written, lambda _: sent.set(), hang))
    with connect(gateway, request_bytes(path, key["key"], body_for(path, model="scripted"))):
        assert sent.wait(30)
        time.sleep(0.3)
    assert gateway.spent_by(key)["completion_tokens"] == 3


def test_what_shutdown_cuts_off_before_any_content_is_free(lab):
    engine = lab.engine()
    gateway = lab.gateway(model_block("m", engine.url) + 'limits { drain_timeout = "200ms" }')
    key = gateway.new_key()
    with ThreadPoolExecutor() as threads:
        bodies = {path: body_for(path, "[tokens=90000]") for path in STREAMING}
        calls = [threads.submit(gateway.post, *each, key["key"]) for each in bodies.items()]
        until(lambda: len(engine.state()["running"]) == 4, "the engine to write")
        gateway.stop()
    assert [call.result().status_code for call in calls] == [503] * 4
    gateway.http.close()
    gateway.admin.close()
    gateway.start()
    assert counts(gateway.spent_by(key, requests=4)) == (0, 0)


def test_a_request_that_runs_out_of_time_pays_for_what_was_done(lab):
    upstream, late = lab.scripted(), threading.Event()
    gateway = lab.gateway(
        model_block("m", upstream.url)
        + model_block("hosted", upstream.url, upstream='kind = "openai"\nhosted = true', pool=None)
        + 'limits { max_request_duration = "500ms" }'
    )
    allow(gateway, "a1", "m", "hosted")
    upstream.will(
        send(SSE_HEAD, *map(chunk, events_of(RECORDED[CHAT])[:3]), hang),
        send(lambda _: late.wait(30), replay("chat")),
    )
    keys = {model: gateway.new_key() for model in ("m", "hosted")}
    for model, key in keys.items():
        assert gateway.post(CHAT, body_for(CHAT, model=model), key["key"]).status_code == 504
    late.set()  # a provider finishes the answer, and bills it
    assert [counts(gateway.spent_by(key)) for key in keys.values()] == [(33, 2), (33, 4)]


def delta(**members):
    return sse(choices=[{"index": 0, "delta": members}])


def block(kind, name):
    change = {"type": kind, name: TEN_TOKENS}
    return sse(type="content_block_delta", index=0, delta=change)


@pytest.mark.parametrize(
    ("path", "model", "event"),
    [
        (CHAT, "plain", delta(content=TEN_TOKENS)),
        (CHAT, "plain", delta(content=" Сегодня очередь пуста, и мы идём")),
        (CHAT, "plain", delta(content="今天的队列是空的、所以")),
        (CHAT, "plain", delta(reasoning=TEN_TOKENS, reasoning_content=TEN_TOKENS)),
        (CHAT, "plain", delta(tool_calls=[{"index": 0, "function": {"arguments": TEN_TOKENS}}])),
        (COMPLETIONS, "plain", sse(choices=[{"index": 0, "text": TEN_TOKENS}])),
        (MESSAGES, "plain", delta(content=TEN_TOKENS)),
        (MESSAGES, "scripted", block("text_delta", "text")),
        (MESSAGES, "scripted", block("thinking_delta", "thinking")),
        (MESSAGES, "scripted", block("input_json_delta", "partial_json")),
        (RESPONSES, "scripted", sse(type="response.output_text.delta", delta=TEN_TOKENS)),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_stream_that_is_left_is_estimated_from_its_text(gateway, upstream, path, model, event):
    key = gateway.new_key()
    upstream.will(send(SSE_HEAD, chunk(event * 100), hang))
    with gateway.stream(path, body_for(path, model=model), key["key"]) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data:"))
        assert len([line for _, line in zip(range(100), lines, strict=False)]) == 100
    row = gateway.spent_by(key)
    assert (row["completion_tokens"], row["estimated"]) == (pytest.approx(1000, rel=0.3), 1)
