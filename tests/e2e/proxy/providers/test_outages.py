"""The breaker, saturation, proxies, guardrails and `doctor`, on a gateway of their own."""

import contextlib
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.e2e.proxy.providers.site import APIS, Sdks, allow, ask, provider_block
from tests.support.processes import ENGINE_KEY, FAIRGATE, free_port, model_block, write_config
from tests.support.providers import ANSWER, FAKES, talk
from tests.support.scripted import hang, http_answer, replay, send
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for, connect, request_bytes

EMAIL = "ada@example.org"
SETTINGS = """
retries = 0
metrics_token_file = "engine.key"
health {\nbreaker_failures = 2\ncooldown = "1s"\n}
pool "spare" { capacity = 4 }
guardrail "pii" {\ntype = "pii"\nteams = ["a2"]\ntimeout = "60s"\n}
guardrail "secrets" {\ntype = "hide_secrets"\nteams = ["a2"]\ntimeout = "60s"\n}
"""
BACKED = 'fallbacks = ["anthropic"]'
FAILING = send(http_answer(500, b""))


@pytest.fixture(scope="module")
def _rig(module_lab):
    with contextlib.ExitStack() as stack:
        fakes = {kind: stack.enter_context(fake(ENGINE_KEY)) for kind, fake in FAKES.items()}
        first, spare, proxy = (module_lab.scripted() for _ in range(3))
        pair = [module_lab.scripted() for _ in range(2)]
        nowhere = SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")
        crowded = 'fallbacks = ["spare"]\nfallback_after = "50ms"'
        models = [
            *(provider_block(kind, fake) for kind, fake in fakes.items()),
            provider_block("flaky", first, kind="openai"),
            provider_block("covered", first, 'fallbacks = ["ollama"]', kind="openai"),
            provider_block("proxied", nowhere, "", f'proxy_url = "{proxy.url}"', kind="openai"),
            model_block("lonely", first.url, pool=None),
            model_block("crowded", first.url, settings=crowded),
            model_block("spare", spare.url, pool="spare"),
            model_block("pair", *(each.url for each in pair), pool=None, settings=BACKED),
        ]
        gateway = module_lab.gateway(SETTINGS + "".join(models), pool="capacity = 1")
        for team in ("a1", "a2"):
            allow(gateway, team, *(block.split('"')[1] for block in models))
        parts = {"first": first, "spare": spare, "proxy": proxy, "nowhere": nowhere.url}
        yield SimpleNamespace(gateway=gateway, fakes=fakes, pair=pair, **parts)


@pytest.fixture
def rig(_rig):
    for upstream in (*_rig.fakes.values(), _rig.first, _rig.spare, _rig.proxy):
        upstream.reset()
    yield _rig
    _rig.gateway.assert_nothing_held()


def status_of(gateway, model):
    return next(p for p in gateway.http.get("/status").json()["providers"] if p["model"] == model)


def test_the_breaker_opens_lets_one_trial_through_and_closes(rig):
    gateway, upstream, go = rig.gateway, rig.first, threading.Event()
    upstream.will(FAILING, FAILING, FAILING, send(lambda _: go.wait(30), replay("chat")))
    answers = [ask(gateway, "chat", "flaky") for _ in range(3)]
    assert [each.status_code for each in answers] == [502, 502, 503]
    assert (answers[2].headers["retry-after"], len(upstream.seen)) == ("1", 2)
    until(lambda: ask(gateway, "chat", "flaky").status_code == 502, "the trial that fails")
    assert gateway.metric("provider_breaker_open", model="flaky") == 1
    with ThreadPoolExecutor() as threads:
        trial = threads.submit(until, lambda: ask(gateway, "chat", "flaky").is_success)
        until(lambda: len(upstream.seen) == 4)
        others = {ask(gateway, "chat", "flaky").json()["error"]["code"] for _ in range(3)}
        go.set()
    assert (trial.result(), others, len(upstream.seen)) == (True, {"breaker_open"}, 4)
    assert ask(gateway, "chat", "flaky").is_success
    state = status_of(gateway, "flaky")
    assert (state["calls"], state["errors"], state["breaker"]) == (5, 3, "closed")
    assert state["skipped"] >= 4


def test_an_open_breaker_goes_straight_to_the_fallback(rig):
    rig.first.always(FAILING)
    served = [ask(rig.gateway, "chat", "covered").json()["model"] for _ in range(3)]
    assert (served, len(rig.first.seen)) == (["ollama"] * 3, 2)


def test_one_tenant_cannot_shut_the_only_healthy_engine(rig):
    rig.first.will(FAILING, FAILING, FAILING)
    assert [ask(rig.gateway, "chat", "lonely").status_code for _ in range(4)] == [502] * 3 + [200]


def test_status_has_the_access_rule_of_metrics(rig):
    http, afar = rig.gateway.http, {"x-forwarded-for": "192.0.2.7"}
    assert ask(rig.gateway, "chat", "openai").is_success
    assert http.get("/status", headers=afar).status_code == 401
    status = http.get("/status", headers=afar | {"authorization": f"Bearer {ENGINE_KEY}"}).json()
    assert status["calls"] == rig.gateway.metric("requests_total") > 0
    assert status["cost_usd"] == pytest.approx(rig.gateway.metric("usd_total"))


def test_a_saturated_pool_sends_requests_to_the_fallbacks_pool(rig):
    gateway = rig.gateway
    rig.first.will(hang)
    with connect(gateway, request_bytes(CHAT, gateway.key(), body_for(CHAT, model="crowded"))):
        until(lambda: rig.first.seen)
        response = ask(gateway, "chat", "crowded", gateway.key("b1"))
        assert (response.json()["model"], len(rig.first.seen)) == ("spare", 1)
        assert rig.spare.seen[0].json()["priority"] == 0  # b has a share there
        rig.spare.always(FAILING)
        threads = ThreadPoolExecutor()
        waiting = threads.submit(ask, gateway, "chat", "crowded", gateway.key("b1"))
        until(lambda: len(rig.spare.seen) == 2 and gateway.metric("queue_length") == 1)
    assert waiting.result().json()["model"] == "crowded"


def test_markers_that_are_kept_for_a_fallback_do_not_move_a_conversation(rig):
    def homes(opening):
        for upstream in rig.pair:
            upstream.reset()
            upstream.always(replay("messages"))
        for turn in range(4):
            system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"}]
            texts = [{"type": "text", "text": opening(turn) * 2000} for _ in range(turn + 1)]
            texts[-1]["cache_control"] = {"type": "ephemeral"}
            messages = [{"role": "user", "content": texts}]
            assert ask(rig.gateway, "messages", "pair", system=system, messages=messages).is_success
        return sum(bool(upstream.seen) for upstream in rig.pair)

    assert (homes(lambda turn: "same "), homes(lambda turn: f"new {turn}")) == (1, 2)


def test_extra_fields_count_toward_the_queues_bytes(rig):
    gateway = rig.gateway
    rig.first.will(hang)
    rig.spare.always(FAILING)
    body = body_for(CHAT, model="crowded")
    with connect(gateway, request_bytes(CHAT, gateway.key(), body)):
        until(lambda: rig.first.seen)
        heavy = body | {"bad_words": ["x" * 50_000]}
        with connect(gateway, request_bytes(CHAT, gateway.key("b1"), heavy)):
            until(lambda: gateway.metric("queue_bytes") > 50_000)


@pytest.mark.parametrize("stream", [False, True])
def test_an_upstream_behind_a_proxy(rig, stream):
    rig.proxy.always(replay("chat-stream" if stream else "chat"))
    response = ask(rig.gateway, "messages", "proxied", stream=stream)
    assert (response.status_code, "message_stop" in response.text) == (200, stream)
    assert rig.proxy.seen[0].path == rig.nowhere + CHAT
    assert rig.proxy.seen[0].headers["authorization"] == f"Bearer {ENGINE_KEY}"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["anthropic", "gemini"])
@pytest.mark.parametrize("api", APIS)
def test_guardrails_mask_texts_and_leave_signatures_alone(rig, api, kind, stream):
    sdks, fake = Sdks(rig.gateway), rig.fakes[kind]
    sdks.use({"key": rig.gateway.key("a2")})
    fields = json.loads(json.dumps(talk.opening(api) | {"model": kind}).replace("Hi", EMAIL))
    if api == "chat":
        fields["tools"][0]["function"]["strict"] = True
    fake.text = f"{ANSWER} {EMAIL}"
    first = sdks.turn(api, fields, stream)
    said, _ = talk.texts_of(api, sdks.turn(api, talk.continued(api, fields, first), stream))
    assert (said.startswith(ANSWER), EMAIL in said) == (True, False)
    assert not any(EMAIL.encode() in seen.body for seen in fake.seen)
    assert b'ignature":"' in fake.seen[1].body
    assert b"skip_thought" not in fake.seen[1].body


@pytest.mark.parametrize("stream", [False, True])
def test_guardrails_read_translated_reasoning(rig, monkeypatch, stream):
    monkeypatch.setattr(rig.fakes["anthropic"], "thought", f"Ask {EMAIL} now.")
    fields = talk.opening("chat") | {"model": "anthropic", "stream": stream}
    text = ask(rig.gateway, "chat", key=rig.gateway.key("a2"), **fields).text
    assert ("reasoning_content" in text, "example.org" in text) == (True, False)


def test_health_checks_pass_and_run_no_model(rig):
    for kind in FAKES:
        assert rig.gateway.metric("upstream_healthy", model=kind) == 1
    assert not any(fake.seen for fake in rig.fakes.values())


def test_doctor_checks_each_providers_key_and_model_for_free(rig, lab):
    models = "".join(provider_block(kind, fake) for kind, fake in rig.fakes.items())
    models += provider_block("locked", rig.fakes["gemini"], "", 'key_file = "master.key"')
    config = write_config(lab.path("doctor"), models)
    done = subprocess.run([*FAIRGATE, "doctor", "-c", config, "--json"], capture_output=True)
    found = {
        each["model"]: [check["status"] for check in each["checks"][:3]]
        for each in json.loads(done.stdout)["upstreams"]
    }
    assert found == {kind: ["ok"] * 3 for kind in FAKES} | {"locked": ["ok", "failed", "skipped"]}
    assert not any(fake.seen for fake in rig.fakes.values())
