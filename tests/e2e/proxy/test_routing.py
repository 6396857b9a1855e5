"""Choosing upstreams, and what their failures turn into."""

import contextlib
import ssl

import pytest
import trustme

from tests.support.processes import free_port, model_block
from tests.support.scripted import SSE_HEAD, chunk, events_of, hang, http_answer, replay, send
from tests.support.waiting import until
from tests.support.wire import (
    CHAT,
    EMBEDDINGS,
    MESSAGES,
    RECORDED,
    RESPONSES,
    body_for,
    connect,
    request_bytes,
)

RUBBISH = {
    "closes": send(close=True),
    "not HTTP": send(b"SSH-2.0-OpenSSH\r\n", close=True),
    "HTML": send(http_answer(200, b"<html>")),
    "a list": send(http_answer(200, b"[]")),
    "other JSON": send(http_answer(200, b'{"ok":true}')),
    "deep JSON": send(http_answer(200, b'{"choices":' + b"[" * 100_000)),
    "cut short": send(http_answer(200, b'{"choices":[]}')[:-3], close=True),
    "endless headers": send(b"HTTP/1.1 200 OK\r\nx: " + b"a" * 200_000, hang),
    "500": send(http_answer(500, b'{"error":{"message":"SECRET"}}')),
    "our key refused": replay("error-bad-key"),
    "our model unknown": replay("error-chat-unknown-model"),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("what", RUBBISH)
def test_rubbish_is_retried_then_a_502_that_costs_nothing(gateway, upstream, what, stream):
    upstream.always(RUBBISH[what])
    key = gateway.new_key()
    response = gateway.post(CHAT, body_for(CHAT, model="scripted", stream=stream), key["key"])
    assert (response.status_code, response.json()["error"]["code"]) == (502, "upstream_error")
    assert not any(secret in response.text for secret in ("SECRET", "smol", "127.0.0.1"))
    assert len(upstream.seen) == 1 if what.startswith("our") else len(upstream.seen) >= 3
    row = gateway.spent_by(key)
    assert (row["prompt_tokens"], row["gpu_hours"], row["estimated"]) == (0, 0, 0)


@pytest.mark.parametrize(
    ("capture", "path", "status", "code", "calls"),
    [
        ("error-chat-context-too-long", CHAT, 400, "context_length_exceeded", 1),
        ("error-messages-context-too-long", MESSAGES, 400, "context_length_exceeded", 1),
        ("error-messages-validation", MESSAGES, 400, "invalid_request", 1),
        ("error-chat-stream-in-band", CHAT, 400, "invalid_request", 1),
        ("error-messages-stream-in-band", MESSAGES, 502, "upstream_error", 3),
        ("error-route-not-served", EMBEDDINGS, 404, "route_not_served", 1),
        ("error-chat-queue-full", CHAT, 503, "upstream_busy", 3),
    ],
)
def test_vllms_errors(gateway, upstream, capture, path, status, code, calls):
    upstream.always(replay(capture))
    response = gateway.post(path, body_for(path, model="scripted", stream=path != EMBEDDINGS))
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert len(upstream.seen) == calls


@pytest.mark.parametrize(
    "usage", [b"null", b'{"prompt_tokens":-5}', b'{"prompt_tokens":1e30}', b'"x"']
)
def test_an_answer_without_sound_usage_is_served_and_estimated(gateway, upstream, usage):
    upstream.will(send(http_answer(200, b'{"choices":[{"text":"Hello"}],"usage":%b}' % usage)))
    key = gateway.new_key()
    assert gateway.post(CHAT, body_for(CHAT, "word " * 80, "scripted"), key["key"]).is_success
    row = gateway.spent_by(key)
    assert row["estimated"] == 1
    assert 100 <= row["prompt_tokens"] <= 120


@pytest.mark.parametrize(("path", "count"), [(CHAT, 1), (MESSAGES, 2), (RESPONSES, 4)])
def test_a_stream_that_dies_before_its_first_content_is_retried_unseen(
    gateway, upstream, path, count
):
    opening = events_of(RECORDED[path])[:count]
    upstream.will(
        replay(RECORDED[path]),
        send(SSE_HEAD, *map(chunk, opening), close=True),
        replay(RECORDED[path]),
    )
    key = gateway.new_key()
    body = body_for(path, model="scripted", stream=True)
    undisturbed, retried = gateway.post(path, body), gateway.post(path, body, key["key"])
    assert retried.text == undisturbed.text
    assert gateway.spent_by(key)["prompt_tokens"] == 33


def test_redirects_are_not_followed(gateway, upstream, lab):
    elsewhere = lab.scripted()
    upstream.always(send(http_answer(307, b"", f"location: {elsewhere.url}{CHAT}\r\n".encode())))
    response = gateway.post(CHAT, body_for(CHAT, model="scripted"))
    assert (response.status_code, "location" in response.headers) == (502, False)
    assert not elsewhere.open


def test_the_least_busy_upstream_is_chosen(lab):
    upstreams = [lab.scripted() for _ in range(3)]
    gateway = lab.gateway(model_block("m", *(each.url for each in upstreams)))
    for each in upstreams[:2]:
        each.always(hang)
    with contextlib.ExitStack() as stack:
        for number in range(12):
            body = body_for(CHAT, f"Question {number}")
            stack.enter_context(connect(gateway, request_bytes(CHAT, gateway.key(), body)))
            until(lambda n=number: sum(len(each.seen) for each in upstreams) > n)
            until(lambda: gateway.metric("upstream_inflight", upstream="u2") == 0)
    assert [len(each.seen) for each in upstreams] == [1, 1, 10]


def test_a_failing_upstream_cools_down_but_a_busy_one_does_not(lab):
    failing, busy, good = lab.scripted(), lab.scripted(), lab.scripted()
    failing.always(send(http_answer(500, b"")))
    busy.always(replay("error-chat-queue-full"))
    dead = f"http://127.0.0.1:{free_port()}"
    models = model_block("m", failing.url, busy.url, good.url) + model_block("n", dead, good.url)
    gateway = lab.gateway(models + 'health { cooldown = "1h" }')
    for number in range(24):
        assert gateway.post(CHAT, body_for(CHAT, f"Question {number}", "mn"[number % 2])).is_success
    assert (len(failing.seen), len(good.seen)) == (1, 24)
    assert len(busy.seen) > 1
    assert gateway.metric("upstream_retries_total", model="m") == 1 + len(busy.seen)


def test_a_cooled_upstream_is_used_again(lab):
    flaky, good = lab.scripted(), lab.scripted()
    flaky.will(send(http_answer(500, b"")))
    gateway = lab.gateway(model_block("m", flaky.url, good.url) + 'health { cooldown = "200ms" }')
    until(lambda: gateway.post(CHAT, body_for(CHAT)).is_success and len(flaky.seen) > 1)
    assert gateway.metric("requests_total", status="502") == 0


def test_health_checks_take_an_upstream_out_and_back(lab):
    sick, good = lab.scripted(), lab.scripted()
    healthy, sick.gets["/health"] = sick.gets["/health"], http_answer(503, b"")
    gateway = lab.gateway(model_block("m", sick.url, good.url) + 'health { interval = "50ms" }')
    until(lambda: gateway.metric("upstream_healthy") == 1)
    for _ in range(6):
        gateway.post(CHAT, body_for(CHAT))
    assert (len(sick.seen), len(good.seen)) == (0, 6)
    sick.gets["/health"] = healthy
    until(lambda: gateway.post(CHAT, body_for(CHAT)).is_success and sick.seen)


def test_zero_retries_means_one_attempt(lab):
    upstream = lab.scripted()
    upstream.always(send(http_answer(500, b"")))
    gateway = lab.gateway("retries = 0" + model_block("m", upstream.url + "/prefix/v1/"))
    assert gateway.post(CHAT, body_for(CHAT)).status_code == 502
    assert [seen.path for seen in upstream.seen] == [f"/prefix{CHAT}"]


def test_tls_on_both_sides(lab):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    ca, pem = lab.path("ca.pem"), lab.path("server.pem")
    authority.cert_pem.write_to_path(ca)
    certificate.private_key_and_cert_chain_pem.write_to_path(pem)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(server)
    upstream = lab.scripted(tls=server)
    gateway = lab.gateway(
        model_block("m", upstream.url, upstream=f'ca_file = "{ca}"')
        + model_block("untrusted", upstream.url)
        + f'tls {{\ncert_file = "{pem}"\nkey_file = "{pem}"\n}}',
        http={"verify": ssl.create_default_context(cafile=ca)},
    )
    assert gateway.url.startswith("https://")
    upstream.will(replay("chat-stream"))
    assert gateway.post(CHAT, body_for(CHAT, "x" * 2_000_000, stream=True)).text.endswith(
        "[DONE]\n\n"
    )
    refused = gateway.post(CHAT, body_for(CHAT, model="untrusted"))
    assert (refused.status_code, "certificate" in refused.text) == (502, True)
    assert len(upstream.seen) == 1
