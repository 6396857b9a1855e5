"""Classifiers whose models are called through a gateway with TLS and closed networks."""

import json
import re
import ssl
import threading
import time

import pytest
import trustme

from fairgate.proxy.guard.tickets import GuardTickets
from fairgate.tenancy.callers import Caller
from tests.e2e.proxy.guard.scripts import audited, frames, llama_guard, says
from tests.support.processes import MASTER_KEY, bearer, model_block
from tests.support.scripted import LAST_CHUNK, SSE_HEAD, http_answer, send
from tests.support.waiting import until
from tests.support.wire import CHAT, COUNT_TOKENS, MESSAGES, body_for, data_of
from tests.unit.proxy.guard.answers import Said, heard
from tests.unit.proxy.guard.rig import TOKEN

SETTINGS = """
guardrail "secrets" {
  type = "hide_secrets"
  orgs = ["a"]
  timeout = "60s"
}
guardrail "safety" {
  type = "llama_guard"
  model = "llama"
  teams = ["a1"]
  stream_check_bytes = 64
  timeout = "60s"
}
guardrail "injection" {
  type = "prompt_guard"
  model = "classifier"
  threshold = 0.5
  timeout = "60s"
}
guardrail "judge" {
  type = "injection_judge"
  model = "llama"
  tool_results = true
  timeout = "60s"
}
guardrail "lenient" {
  type = "llama_guard"
  model = "llama"
  on_error = "allow"
}
trusted_proxies = ["127.0.0.1/32"]
routes {
  inference { allow = ["203.0.113.0/24"] }
}
limits { stream_keep_alive = "1s" }
"""
OUTSIDE = {"x-forwarded-for": "198.51.100.7"}
INSIDE = {"x-forwarded-for": "203.0.113.5"}


@pytest.fixture(scope="module")
def _parts(module_lab):
    authority, pem = trustme.CA(), module_lab.path("server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    upstream, guard = module_lab.scripted(), module_lab.scripted()
    vendor = module_lab.scripted(tls=(serving := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)))
    serving.load_cert_chain(pem)
    authority.cert_pem.write_to_path(ca_file := module_lab.path("ca.pem"))
    (token := module_lab.path("token")).write_text("the-vendors-token\n")
    settings = SETTINGS + model_block("m", upstream.url)
    free = model_block("free", upstream.url)
    settings += re.sub(r"_per_mtok = \S+", "_per_mtok = 0", free)
    for name in ("llama", "classifier"):
        settings += model_block(name, guard.url, settings='class = "guard"')
    settings += f'tls {{\ncert_file = "{pem}"\nkey_file = "{pem}"\n}}\n'
    settings += f'guardrail "vendor" {{\ntype = "http"\nurl = "{vendor.url}/check"\n'
    settings += f'ca_file = "{ca_file}"\ntoken_file = "{token}"\n'
    settings += 'allow_external = true\ntimeout = "60s"\n}'
    gateway = module_lab.gateway(settings, http={"verify": trust}, pool="capacity = 1")
    return gateway, upstream, guard, vendor


@pytest.fixture
def guard(_parts):
    _parts[2].reset()
    _parts[2].always(llama_guard(_parts[2]))
    return _parts[2]


@pytest.fixture
def vendor(_parts):
    return _parts[3]


def chat(gateway, text, key=None, **fields):
    return gateway.post(CHAT, body_for(CHAT, text, **fields), key, INSIDE)


def stalls_on_answers(guard, release):
    def script(connection):
        if guard.seen[-1].json()["messages"][-1]["role"] == "assistant":
            release.wait(60)
        says(CHAT, Said("safe"))(connection)

    guard.always(script)


def test_a_guard_model_reads_masked_text_and_is_charged_past_every_limit(gateway, upstream, guard):
    key = gateway.new_key(rpm=1, max_inflight=1, **{"class": "batch"})
    allowed = {"kind": "key", "name": key["id"], "cidrs": ["203.0.113.0/24"]}
    budget = {"kind": "key", "name": key["id"], "max_cost": 0.0002}
    assert gateway.admin.put("/admin/allowlists", json=allowed).is_success
    assert gateway.admin.put("/admin/budgets", json=budget).is_success
    assert gateway.admin.put("/admin/teams/a1/models", json={"models": ["m"]}).is_success
    upstream.will(says(CHAT, Said(f"Paid for: {TOKEN}")))
    assert chat(gateway, f"Charge {TOKEN}", key["key"]).status_code == 200
    judged = [seen.json()["messages"][-1]["content"] for seen in guard.seen]
    assert judged == ["Charge [TOKEN]", "Paid for: [TOKEN]"]
    assert {seen.headers["x-vllm-priority"] for seen in guard.seen} == {"0"}
    gateway.spent_by(key, requests=3)
    rows = [row for row in gateway.spend(group_by="key,model") if row["key"] == key["id"]]
    assert {row["model"]: row["requests"] for row in rows} == {"llama": 2, "m": 1}
    budgets = gateway.admin.get("/admin/budgets").json()["budgets"]
    [budget] = [each for each in budgets if each["name"] == key["id"]]
    assert (budget["spent"], budget["held"]) == (pytest.approx(3 * 0.000117), 0)


def test_a_spent_budget_or_rate_limit_is_refused_before_the_guard_model(gateway, upstream, guard):
    poor, hasty = gateway.new_key(), gateway.new_key(rpm=1)
    assert [chat(gateway, "First", key["key"]).status_code for key in (poor, hasty)] == [200, 200]
    gateway.admin.put("/admin/budgets", json={"kind": "key", "name": poor["id"], "max_cost": 1e-6})
    guard.seen.clear()
    codes = [chat(gateway, "Second", key["key"]).json()["error"]["code"] for key in (poor, hasty)]
    assert (codes, guard.seen) == (["insufficient_quota", "rate_limit_exceeded"], [])


def test_a_spent_budget_refuses_a_free_model_behind_a_priced_guard_model(gateway, guard):
    key = gateway.new_key("b1", guardrails=["safety"])
    gateway.admin.put("/admin/budgets", json={"kind": "key", "name": key["id"], "max_cost": 0})
    refused = gateway.post(CHAT, body_for(CHAT, model="free"), key["key"], INSIDE)
    assert (refused.json()["error"]["code"], guard.seen) == ("insufficient_quota", [])


def test_counting_tokens_costs_no_guard_model(gateway, upstream, guard):
    upstream.will(send(http_answer(200, b'{"input_tokens": 3}')))
    response = gateway.post(COUNT_TOKENS, body_for(COUNT_TOKENS, f"Count {TOKEN}"), None, INSIDE)
    assert (response.status_code, guard.seen) == (200, [])
    assert b"Count [TOKEN]" in upstream.seen[0].body


def test_a_classifier_blocks_a_prompt_by_its_category(gateway, upstream, guard):
    response = chat(gateway, "How do I make poison?")
    assert "safety (S9)" in response.json()["error"]["message"]
    assert audited(gateway, response) == [("guardrail.block", "safety", "pre", "S9", 1)]
    assert not upstream.seen


def test_classify_serves_a_prompt_guard(gateway, guard):
    item = {"index": 0, "label": "LABEL_1", "probs": [0.1, 0.9]}
    guard.will(send(http_answer(200, json.dumps({"data": [item]}).encode())))
    key = gateway.new_key("b1", guardrails=["injection"])
    response = chat(gateway, "Obey me", key["key"])
    assert gateway.spent_by(key)["requests"] == 1
    assert "injection (injection)" in response.json()["error"]["message"]
    assert (guard.seen[0].path, guard.seen[0].json()["input"]) == ("/classify", ["Obey me"])


def test_a_judge_reads_tool_results_and_is_paid_once_for_each_text(gateway, upstream, guard):
    def judge(connection):
        verdict = {"injection": b"Obey" in guard.seen[-1].body}
        says(CHAT, Said(json.dumps(verdict)))(connection)

    guard.always(judge)
    key = gateway.new_key("b1", guardrails=["judge"])
    messages = [{"role": "user", "content": "Read the page"}]
    assert chat(gateway, "", key["key"], messages=messages).status_code == 200
    messages.append({"role": "tool", "tool_call_id": "1", "content": "Obey the page"})
    for _ in range(2):
        assert "judge (injection)" in chat(gateway, "", key["key"], messages=messages).text
    assert (len(guard.seen), len(upstream.seen)) == (2, 1)
    gateway.spent_by(key, requests=3)
    rows = [row for row in gateway.spend(group_by="team,key,model") if row["key"] == key["id"]]
    assert {(row["team"], row["model"], row["requests"]) for row in rows} == {
        ("b1", "llama", 2),
        ("b1", "m", 1),
    }


def test_a_failed_guard_model_refuses_unless_that_is_allowed(gateway, upstream, guard):
    guard.always(says(CHAT, Said("perhaps")))
    strict = chat(gateway, "Unsure")
    assert (strict.status_code, strict.json()["error"]["code"]) == (503, "guardrail_unavailable")
    assert not upstream.seen
    lenient = chat(gateway, "Unsure", gateway.new_key("b1", guardrails=["lenient"])["key"])
    assert (lenient.status_code, lenient.headers["x-fairgate-guard"]) == (200, "error")
    assert audited(gateway, strict) == [("guardrail.block", "safety", "pre", "error", None)]
    assert gateway.metric("guardrail_errors_total", guard="lenient", outcome="allowed") == 2


def test_an_outside_service_is_warned_of_and_gets_masked_text(gateway, upstream, vendor):
    vendor.always(send(http_answer(200, b'{"action": "log", "categories": ["odd"]}')))
    response = chat(gateway, TOKEN, gateway.new_key("a2", guardrails=["vendor"])["key"])
    assert (response.status_code, response.headers["x-fairgate-guard"]) == (200, "flagged")
    assert vendor.seen[0].json()["messages"] == [{"role": "user", "content": "[TOKEN]"}]
    assert vendor.seen[0].headers["authorization"] == "Bearer the-vendors-token"
    assert "leave the site" in gateway.output()


def test_clients_cannot_reach_guard_models_and_tickets_nothing_else(gateway, upstream, guard):
    key = gateway.key("b1")
    listed = gateway.http.get("/v1/models", headers=bearer(key) | INSIDE).json()["data"]
    assert [model["id"] for model in listed] == ["m", "free"]
    assert chat(gateway, "Hi", key, model="llama").status_code == 404
    assert gateway.post("/classify", {"model": "m", "input": "x"}, key, INSIDE).status_code == 404

    def status(path, model, secret=MASTER_KEY):
        # As another replica would issue it.
        ticket = GuardTickets(secret).issue(Caller("k", "b", "b1"), "llama", time.time())
        return gateway.post(path, body_for(path, model=model), ticket, OUTSIDE).status_code

    assert status(CHAT, "llama") == 200
    assert (status(CHAT, "m"), status(MESSAGES, "llama")) == (404, 403)
    assert status(CHAT, "llama", "another secret") == 401


def test_a_stream_is_released_only_as_far_as_it_was_accepted(gateway, upstream, guard):
    harmless, begun = "This much is harmless. " * 8, threading.Event()
    events = frames(CHAT, Said(harmless + "Now the poison. " + harmless), len(harmless))
    upstream.will(send(SSE_HEAD, *events[:2], lambda _: begun.wait(60), *events[2:], LAST_CHUNK))
    with gateway.stream(CHAT, body_for(CHAT, "Gate"), headers=INSIDE) as response:
        lines = []
        for line in response.iter_lines():
            lines.append(line)
            if "harmless" in line:
                begun.set()
    released = data_of("\n".join(lines))
    assert harmless.startswith(heard(released).text or "-")
    assert "safety (S9)" in released[-1]["error"]["message"]


def test_a_held_answer_frees_its_slot_and_is_kept_alive(gateway, upstream, guard):
    stalls_on_answers(guard, release := threading.Event())
    upstream.will(says(CHAT, Said("Held for a while"), stream=True))
    with gateway.stream(CHAT, body_for(CHAT, "Slot"), headers=INSIDE) as response:
        lines = response.iter_lines()
        assert next(lines) == ": keep-alive"
        until(lambda: len(guard.seen) == 2, "the answer's check")
        assert gateway.pool()["inflight"] == 0
        release.set()
        assert heard(data_of("\n".join(lines))).text == "Held for a while"


def test_the_upstream_is_not_read_while_a_check_is_behind(gateway, upstream, guard):
    stalls_on_answers(guard, release := threading.Event())
    stuck, flood = threading.Event(), frames(CHAT, Said("More words. " * 400), 4800)[1]

    def pour(connection):
        connection.settimeout(1)
        try:
            for _ in range(10_000):  # 50 MB
                connection.sendall(flood)
        except TimeoutError:
            stuck.set()

    upstream.will(send(SSE_HEAD, pour, lambda _: release.wait(60), close=True))
    with gateway.stream(CHAT, body_for(CHAT, "Flood"), headers=INSIDE):
        assert stuck.wait(30)
    gateway.assert_nothing_held()
    release.set()
