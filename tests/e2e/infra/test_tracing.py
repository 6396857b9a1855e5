"""Traces, as a collector gets them from the gateway and its sidecars."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import trustme
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai

from tests.e2e.proxy.guard.scripts import frames, llama_guard, says
from tests.support.collector import GrpcCollector, HttpCollector
from tests.support.exporting import reload
from tests.support.processes import ENGINE_KEY, MASTER_KEY, bearer, model_block, write_config
from tests.support.receivers import HttpReceiver, endless, private_tls
from tests.support.scraping import scrape_all
from tests.support.scripted import SSE_HEAD, chunk, hang, http_answer, send
from tests.support.tool_servers import MODERN, Agent, Puppet, allow, answer, server_block
from tests.support.waiting import until
from tests.support.wire import CHAT, ROUTES, STREAMING, body_for
from tests.unit.proxy.guard.answers import Said
from tests.unit.proxy.guard.rig import TOKEN

MARK = "zqmarked"
COLLECTOR_TOKEN = "token-of-the-collector"
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
THEIRS = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": f"vendor={MARK}"}
SETTINGS = """
guardrail "secrets" {
  type = "hide_secrets"
  teams = ["a2"]
  timeout = "60s"
}
guardrail "safety" {
  type = "llama_guard"
  model = "llama"
  teams = ["a2"]
  timeout = "60s"
}
log {
  level = "debug"
  access = true
}
health {
  cooldown = "1ms"
  breaker_failures = 0
}
retry_backoff = "1ms"
"""


def tracing(endpoint, *more):
    return "\n".join(["\ntracing {", f'endpoint = "{endpoint}"', *more, "}\n"])


@pytest.fixture(scope="module")
def _rig(module_lab):
    """Team a2 is guarded. The environment asks for all that the block does not."""
    upstream, guard, tools = module_lab.scripted(), module_lab.scripted(), Puppet()
    tls, authority = private_tls(module_lab.folder)
    (token := module_lab.path("token")).write_text(COLLECTOR_TOKEN + "\r\n")
    with HttpCollector(tls=tls) as collector, HttpReceiver() as decoy:
        settings = tracing(collector.url, f'ca_file = "{authority}"', f'token_file = "{token}"')
        settings += SETTINGS + server_block("s", tools.url, MODERN) + model_block("m", upstream.url)
        settings += model_block("plain", upstream.url, upstream='kind = "openai"', pool=None)
        settings += model_block("shaky", guard.url, settings='fallbacks = ["plain"]', pool=None)
        settings += model_block("llama", guard.url, settings='class = "guard"')
        with pytest.MonkeyPatch.context() as patch:
            mislead(patch, decoy)
            gateway = module_lab.gateway(settings, pool="capacity = 1")
        for team in ("a1", "a2"):
            allow(gateway, team, "*")
        yield SimpleNamespace(**locals())
        assert decoy.requests == []
        gateway.stop()
    tools.close()


def mislead(patch, decoy):
    for name in ("https_proxy", "http_proxy", "grpc_proxy", "OTEL_EXPORTER_OTLP_ENDPOINT"):
        patch.setenv(name, decoy.url)
    for name in ("no_proxy", "NO_PROXY"):
        patch.delenv(name, raising=False)
    patch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-stray=1")
    patch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    patch.setenv("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", "absent.pem")
    patch.setenv("OTEL_SERVICE_NAME", "other")
    patch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    patch.setenv("OTEL_SDK_DISABLED", "true")


@pytest.fixture
def rig(_rig):
    for each in (_rig.upstream, _rig.guard, _rig.tools):
        each.reset()
    _rig.guard.always(llama_guard(_rig.guard))
    yield _rig
    _rig.gateway.assert_nothing_held()


def chat(gateway, text="Hello", team="a1", headers=None, **fields):
    return gateway.post(CHAT, body_for(CHAT, text, **fields), gateway.key(team), headers)


def test_a_request_with_a_retry(rig):
    key = rig.gateway.new_key()
    rig.upstream.will(send(http_answer(500, b"{}")), says(CHAT, Said("Hi there"), stream=True))
    body = body_for(CHAT, stream=True, max_tokens=50)
    response = rig.gateway.post(CHAT, body, key["key"], THEIRS)
    trace = rig.collector.trace_of(response)
    root, auth, _, failed, served = trace
    assert trace.outline() == f"fairgate {CHAT}\n  auth\n  queue\n  upstream\n  upstream"
    assert root.start <= auth.start <= auth.end <= failed.start < failed.end <= served.start
    assert served.start < served.end <= root.end
    assert (root.kind, root.parent, root.failed, served.kind) == ("server", "", False, "client")
    usage = {gen_ai.GEN_AI_USAGE_INPUT_TOKENS: 7, gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: 11}
    wanted = {
        "http.response.status_code": 200,
        "fairgate.org": "a",
        "fairgate.team": "a1",
        "fairgate.key_id": key["id"],
        "fairgate.pool": "gpus",
        "fairgate.priority": int(response.headers["x-fairgate-priority"]),
        "fairgate.borrowed": False,
        "fairgate.usage.estimated": False,
        gen_ai.GEN_AI_OPERATION_NAME: "chat",
        gen_ai.GEN_AI_REQUEST_MODEL: "m",
        gen_ai.GEN_AI_REQUEST_MAX_TOKENS: 50,
    }
    assert (wanted | usage).items() <= root.attributes.items()
    assert 0 < root.attributes["gen_ai.response.time_to_first_chunk"] * 1e9 < root.end - root.start
    assert (usage | {gen_ai.GEN_AI_REQUEST_MODEL: "served"}).items() <= served.attributes.items()
    assert (failed.failed, failed.attributes["http.response.status_code"]) == (True, 500)
    assert root.events == []

    assert root.trace != TRACE
    sent = [
        (seen.headers["traceparent"], "tracestate" in seen.headers) for seen in rig.upstream.seen
    ]
    assert sent == [(f"00-{root.trace}-{span.id}-01", False) for span in (failed, served)]
    for headers, _ in rig.collector.exports():
        assert headers["authorization"] == f"Bearer {COLLECTOR_TOKEN}"
        assert "x-stray" not in headers


def test_a_fallback_to_a_provider_which_is_not_told_of_the_trace(rig):
    rig.guard.always(send(http_answer(500, b"{}")))
    trace = rig.collector.trace_of(chat(rig.gateway, model="shaky"))
    assert trace.root.events == [
        ("fallback", {"fairgate.model": "plain", "fairgate.upstream": "u0"})
    ]
    assert trace.root.attributes[gen_ai.GEN_AI_RESPONSE_MODEL] == "plain"
    assert trace.named("upstream")[-1].attributes[gen_ai.GEN_AI_PROVIDER_NAME] == "openai"
    assert "traceparent" in rig.guard.seen[0].headers
    assert "traceparent" not in rig.upstream.seen[0].headers


def test_refusals_and_failures(rig):
    unknown = rig.gateway.post(CHAT, body_for(CHAT), "fg-unknown", THEIRS)
    rig.upstream.always(send(http_answer(500, b"{}")))
    broken = rig.collector.trace_of(chat(rig.gateway)).root
    assert (broken.failed, broken.attributes["error.type"]) == (True, "upstream_error")
    root, auth = rig.collector.trace_of(unknown)
    assert (root.attributes["http.response.status_code"], root.failed) == (401, False)
    assert (auth.name, auth.failed) == ("auth", True)


def test_a_wait_in_the_queue_and_a_client_that_leaves(rig):
    rig.upstream.will(send(SSE_HEAD, *frames(CHAT, Said("Hello"))[:2], hang))
    with ThreadPoolExecutor(1) as threads:
        with rig.gateway.stream(CHAT, body_for(CHAT)) as first:
            second = threads.submit(chat, rig.gateway, team="b1")
            until(lambda: rig.gateway.metric("queue_length"), "the waiter")
        waited = rig.collector.trace_of(second.result())
    left = rig.collector.trace_of(first).root.attributes
    assert (left["http.response.status_code"], left["fairgate.usage.estimated"]) == (499, True)
    _, _, queue, upstream = waited
    assert queue.name == "queue"
    assert queue.start < queue.end <= upstream.start
    assert (
        queue.end - queue.start >= (int(second.result().headers["x-fairgate-queue-ms"]) - 2) * 1e6
    )


GUARD_MODEL = f"""
    guardrail safety
      fairgate-guardrails /v1/judge
        fairgate {CHAT}
          auth
          upstream"""
MASKERS = """
    guardrail secrets
      fairgate-guardrails /v1/find"""


def test_a_trace_runs_through_the_guardrails_and_their_model(rig):
    rig.upstream.will(says(CHAT, Said("Here is the poison")))
    trace = rig.collector.trace_of(chat(rig.gateway, f"Use {TOKEN}", "a2"))
    stage = MASKERS + GUARD_MODEL
    steps = ["auth", f"guardrails.pre{stage}", "queue", "upstream", f"guardrails.post{stage}"]
    assert trace.outline() == "\n  ".join([f"fairgate {CHAT}", *steps])
    (pre,), (post,) = trace.named("guardrails.pre"), trace.named("guardrails.post")
    assert pre.attributes["fairgate.guardrail.types"] == ["hide_secrets", "llama_guard"]
    verdicts = [span.attributes["fairgate.guardrail.verdict"] for span in (pre, post)]
    assert verdicts == ["flagged", "blocked"]
    assert post.attributes["fairgate.guardrail.categories"] == ["S9"]
    assert {span.service for span in trace} == {"fairgate", "fairgate-guardrails"}
    assert [trace.root.trace in seen.headers["traceparent"] for seen in rig.guard.seen] == [
        True
    ] * 2


def test_a_tool_call(rig):
    trace = rig.collector.trace_of(Agent(rig.gateway.url, rig.gateway.key()).call("s.t"))
    assert trace.outline().startswith("fairgate /mcp\n  auth\n  fairgate-mcp /v1/read\n")
    assert trace.outline().endswith("\n  execute_tool s.t\n    fairgate-mcp /v1/call")
    wanted = {
        "mcp.method.name": "tools/call",
        "fairgate.team": "a1",
        "http.response.status_code": 200,
    }
    assert wanted.items() <= trace.root.attributes.items()
    assert trace.named("execute_tool s.t")[0].attributes["fairgate.tool.outcome"] == "ok"
    (seen,) = rig.tools.requests("tools/call")
    assert trace.root.trace not in f"{seen.headers} {seen.body}"


def _marked_requests(rig, team):
    gateway, text = rig.gateway, f"{MARK} {TOKEN}"
    said = Said(text, text, json.dumps({MARK: text}))
    error = json.dumps({"error": {"message": text, "code": MARK, "type": MARK, "param": MARK}})
    headers = THEIRS | {"user-agent": MARK, "baggage": f"a={MARK}", "x-request-id": MARK}

    def post(path, script, **fields):
        rig.upstream.always(script)
        body = body_for(path, text, user=MARK, **{MARK: MARK}) | fields
        return gateway.post(f"{path}?{MARK}", body, gateway.key(team), headers)

    for path in ROUTES:
        whole = json.dumps({"data": [text], "input_tokens": 1, "id": MARK}).encode()
        for stream in (False, True) if path in STREAMING else ():
            yield post(path, says(path, said, stream), stream=stream), 200
        if path not in STREAMING:
            yield post(path, send(http_answer(200, whole))), 200
        yield post(path, send(http_answer(400, error.encode()))), 400
    spoken = send(
        http_answer(
            200,
            json.dumps({"text": text, "results": [text], "tokens": [1], "prompt": text}).encode(),
        )
    )
    rig.upstream.always(spoken)
    key = gateway.key(team)
    yield gateway.post("/v1/rerank", {"model": "m", "query": text, "documents": [text]}, key), 200
    yield gateway.post("/tokenize", {"model": "m", "prompt": text}, key), 200
    form = {"data": {"model": "m", "prompt": text}, "files": {"file": (MARK, text.encode())}}
    heard = gateway.http.post("/v1/audio/transcriptions", headers=bearer(key), **form)
    yield heard, 200
    rig.upstream.always(says(CHAT, said))
    yield gateway.post("/v1/chat", body_for(CHAT, text), key), 200
    yield post(CHAT, send(http_answer(500, error.encode()))), 502
    yield post(CHAT, send(http_answer(200, text.encode()))), 502
    yield post(CHAT, send(f"{text}\r\n\r\n".encode(), close=True)), 502
    yield post(CHAT, send(SSE_HEAD, chunk(f"data: {error}\n\n".encode()), hang), stream=True), 502
    yield post(CHAT, hang, model=MARK), 404
    yield post(CHAT, hang, n=MARK), 400
    yield gateway.post(CHAT, body_for(CHAT, text), f"fg-{MARK}"), 401

    agent = Agent(gateway.url, gateway.key(team))
    result = {"content": [{"type": "text", "text": text}]}
    fault = {"code": -32000, "message": text, "data": {"code": MARK}}
    for outcome in ({"result": result}, {"result": result | {"isError": True}}, {"error": fault}):
        rig.tools.on["tools/call"] = lambda asked, _, outcome=outcome: answer(asked, **outcome)
        yield agent.call("s.t", {MARK: text}), 200
    yield agent.call(f"s.{MARK}"), 200
    yield agent.post(MARK), 404


def test_no_text_or_secret_is_in_any_span_log_line_or_metric(rig):
    gateway, responses = rig.gateway, []
    for team in ("a1", "a2"):
        for response, status in _marked_requests(rig, team):
            assert response.status_code == status, response.text
            responses.append(response)
    rig.guard.always(says(CHAT, Said(MARK)))
    responses.append(chat(gateway, f"{MARK} unjudged", "a2"))
    assert responses[-1].status_code == 503
    assert sum(MARK in response.text for response in responses) > 20
    rig.collector.trace_of(responses[-1])

    spans = rig.collector.spans()
    traced = {span.attributes.get("fairgate.request_id") for span in spans}
    assert traced >= {response.headers["x-request-id"] for response in responses}
    names = {name for span in spans for name in span.attributes if name.startswith("gen_ai.")}
    assert names <= {value for value in vars(gen_ai).values() if isinstance(value, str)}
    scrapes = scrape_all(gateway)
    assert len(scrapes) == 3
    assert responses[0].headers["x-request-id"] in gateway.output()
    bodies = [body.decode("latin-1") for _, body in rig.collector.exports()]
    secrets = (
        MARK,
        TOKEN,
        MASTER_KEY,
        ENGINE_KEY,
        COLLECTOR_TOKEN,
        *map(gateway.key, ("a1", "a2")),
    )
    for seen in (gateway.output(), *scrapes, *bodies):
        assert [secret for secret in secrets if secret in seen] == []


def test_grpc_sampling_trust_and_a_dead_collector_across_reloads(lab, monkeypatch):
    upstream, authority = lab.scripted(), trustme.CA()
    authority.cert_pem.write_to_path(pem := lab.path("ca.pem"))
    (token := lab.path("token")).write_text("first")
    models = model_block("m", upstream.url)

    def configure(*block):
        write_config(gateway.config.parent, models + (tracing(*block) if block else ""))
        assert reload(gateway)

    def sent(headers=None):
        assert chat(gateway, headers=headers).status_code == 200
        return upstream.seen[-1].headers.get("traceparent", "")

    with (
        GrpcCollector(authority.issue_cert("127.0.0.1")) as secure,
        GrpcCollector() as plain,
        HttpReceiver() as decoy,
        HttpCollector(endless(b"HTTP/1.1 200 -\r\nx: ", b"x", 0.1)) as stuck,
    ):
        mislead(monkeypatch, decoy)
        gateway = lab.gateway(models)
        assert sent(THEIRS) == ""
        mapped = psutil.Process(gateway.process.pid).memory_maps
        assert not any("/google/_upb/" in each.path for each in mapped())

        grpc = 'protocol = "grpc"'
        configure(secure.address, grpc, f'ca_file = "{pem}"', f'token_file = "{token}"')
        for value in ("first", "second"):
            token.write_text(value)
            assert len(secure.trace_of(chat(gateway))) == 4
            assert secure.exports()[-1][0]["authorization"] == f"Bearer {value}"
        assert any("/google/_upb/" in each.path for each in mapped())

        trusting = (plain.address, grpc, "insecure = true", "trust_client_context = true")
        configure(*trusting, "sample_ratio = 0.5")
        flags = [sent()[-2:] for _ in range(60)]
        assert set(flags) == {"00", "01"}
        unsampled = f"00-{TRACE}-{PARENT}-00"
        assert {sent({"traceparent": unsampled}) for _ in range(10)} == {unsampled}
        configure(*trusting, "sample_ratio = 0")
        assert sent({"traceparent": "rubbish"}).endswith("-00")
        root = plain.trace_of(chat(gateway, headers=THEIRS)).root
        assert (root.trace, root.parent) == (TRACE, PARENT)
        assert upstream.seen[-1].headers["tracestate"] == THEIRS["tracestate"]
        assert len({span.trace for span in plain.spans()}) == flags.count("01") + 1
        assert "x-stray" not in plain.exports()[-1][0]

        configure()
        assert sent(THEIRS) == ""
        configure(stuck.url, "insecure = true")
        until(lambda: sent() and stuck.exports(), "an export that never ends")
        assert sent().endswith("-01")
        assert gateway.stop() == 0
        assert (decoy.requests, "Traceback" in gateway.output()) == ([], False)
