"""The sidecar dies, runs elsewhere or is reconfigured, or a slot is reclaimed."""

import itertools
import ssl
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import trustme

from tests.e2e.admission.test_queue import CANCELLING, OWNER_AND_GUEST, displace
from tests.e2e.proxy.guard.scripts import frames, llama_guard, says
from tests.support.exporting import reload
from tests.support.processes import FAIRGATE, Process, free_port, model_block, write_config
from tests.support.scripted import SSE_HEAD, hang, send
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for, data_of
from tests.unit.proxy.guard.answers import Said, heard
from tests.unit.proxy.guard.rig import TOKEN

SECRETS = 'guardrail "secrets" {\n type = "hide_secrets"\n teams = ["a1"]\n timeout = "60s"\n}\n'
LENIENT = 'guardrail "lenient" {\n type = "hide_secrets"\n on_error = "allow"\n}\n'


def test_the_sidecar_killed_under_load_and_then_reconfigured(lab):
    upstream, free = lab.scripted(), lab.scripted()
    upstream.always(says(CHAT, Said(f"Take {TOKEN}"), stream=True))
    models = model_block("m", upstream.url) + model_block("free", free.url)
    gateway = lab.gateway(models + SECRETS + LENIENT)
    lenient = gateway.new_key("a2", guardrails=["lenient"])["key"]
    keys = {"guarded": gateway.key("a1"), "unguarded": gateway.key("b1"), "lenient": lenient}
    seen, leaks, stop = Counter(), [], threading.Event()

    def load(who):
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            fields = {"stream": True} if who == "guarded" else {"model": "free"}
            response = gateway.post(CHAT, body_for(CHAT, f"{number} {TOKEN}", **fields), keys[who])
            seen[who, response.status_code, response.headers.get("x-fairgate-guard")] += 1
            if who == "guarded" and TOKEN[4:10] in response.text:
                leaks.append(response.text)
            stop.wait(0.02)

    served = "guarded", 200, "flagged"
    with ThreadPoolExecutor(4) as threads:
        runs = [threads.submit(load, who) for who in ("guarded", *keys)]
        try:
            until(lambda: seen[served] > 5, "guarded answers", 60)
            [sidecar] = psutil.Process(gateway.process.pid).children()
            sidecar.kill()
            until(lambda: seen["guarded", 503, "error"] > 2, "refusals")
            before = seen[served]
            until(lambda: seen[served] > before + 2, "its return", 60)
        finally:
            stop.set()
        for run in runs:
            run.result()
    assert not leaks
    assert not [each for each in upstream.seen if TOKEN.encode() in each.body]
    assert {key[:2] for key in seen if key[0] != "guarded"} == {
        ("unguarded", 200),
        ("lenient", 200),
    }
    assert seen["lenient", 200, "error"]

    def answer(key):
        return gateway.post(CHAT, body_for(CHAT, TOKEN, "free"), key)

    # What was found under the old settings is forgotten, and a key never loses its guardrail.
    assert answer(keys["guarded"]).status_code == 200
    blocking = SECRETS.replace("teams", 'action = "block"\n teams')
    write_config(gateway.config.parent, models + blocking)
    reload(gateway)
    assert answer(keys["guarded"]).status_code == 400
    write_config(gateway.config.parent, models)
    reload(gateway)
    assert answer(keys["guarded"]).status_code == 200
    lost = answer(lenient)
    assert (lost.status_code, "'lenient' is no longer configured" in lost.text) == (503, True)
    gateway.assert_nothing_held()


def test_a_sidecar_elsewhere_reaches_guard_models_through_another_replica_with_tls(lab):
    upstream, guard, port, token = lab.scripted(), lab.scripted(), free_port(), lab.path("token")
    guard.always(llama_guard(guard))
    token.write_text("t" * 32)
    models = model_block("m", upstream.url)
    models += model_block("llama", guard.url, settings='class = "guard"')
    authority, pem, ca_file = trustme.CA(), lab.path("server.pem"), lab.path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca_file)
    tls = f'tls {{\ncert_file = "{pem}"\nkey_file = "{pem}"\n}}\n'
    other = lab.gateway(models + tls, http={"verify": ssl.create_default_context(cafile=ca_file)})
    gateway = lab.gateway(
        f'{models}guardrail "safety" {{\ntype = "llama_guard"\nmodel = "llama"\norgs = ["a"]\n'
        f'ca_file = "{ca_file}"\ntimeout = "60s"\n}}\n'
        f'sidecar "guardrails" {{\nurls = ["http://127.0.0.1:{port}"]\ntoken_file = "{token}"\n'
        f'gateway_url = "{other.url}"\n}}'
    )
    command = ["sidecar", "guardrails", "-c", str(gateway.config), "--listen", f"127.0.0.1:{port}"]
    lab.own(Process([*FAIRGATE, *command], lab.path("sidecar.log"))).wait_for_url()
    assert "safety (S9)" in gateway.post(CHAT, body_for(CHAT, "poison")).text
    assert other.metric("requests_total", team="a1", model="llama") == 1


def test_a_borrower_is_reclaimed_while_its_text_is_held(lab):
    upstream = lab.scripted()
    settings = model_block("m", upstream.url) + SECRETS.replace("a1", "b1")
    gateway = lab.gateway(settings, pool=CANCELLING, orgs=OWNER_AND_GUEST)

    def checks():
        return gateway.metric("guardrail_seconds_count", guard="secrets", stage="post")

    def reclaimed(text):
        events = b"".join(frames(CHAT, Said(text), 100)[:-3])
        before, owner = checks(), displace(gateway, upstream, send(SSE_HEAD + events, hang))
        upstream.always(says(CHAT, Said("Again"), stream=True))
        with ThreadPoolExecutor() as threads:
            call = threads.submit(
                gateway.post, CHAT, body_for(CHAT, stream=True), gateway.key("b1")
            )
            until(lambda: checks() > before, "the answer's check", 60)
            owner()
            return data_of(call.result().text)

    assert heard(reclaimed(TOKEN[:20])).text == "Again"
    *released, last = reclaimed(f"Here it is, at last, {TOKEN[:20]}")
    assert "Here it is, at last, ".startswith(heard(released).text or "-")
    assert "overloaded" in str(last["error"])
    gateway.assert_nothing_held()
