"""The admin listener, certificates, probes, and connections in a drain."""

import http.client
import json
import socket
import ssl
import subprocess
import threading

import httpx
import pytest
import trustme

from tests.support.exporting import LOCAL, Exporter, reload
from tests.support.processes import (
    FAIRGATE,
    MASTER_KEY,
    bearer,
    client,
    free_port,
    model_block,
    write_config,
)
from tests.support.scripted import LAST_CHUNK, SSE_HEAD, chunk, events_of, send
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for

APART = 'admin_listen = "127.0.0.1:0"\n'
EVENTS = list(map(chunk, events_of("chat-stream-continuous-usage")))
AUTHORITY = trustme.CA()
TRUST = ssl.create_default_context(cadata=AUTHORITY.cert_pem.bytes().decode())


def admin_of(gateway, **options):
    url = gateway.wait_for(r"admin API is at (\S+)\n")[1]
    gateway.admin = client(url, headers=bearer(MASTER_KEY), **options)
    return gateway.admin


def fairgate(*words):
    return subprocess.run([*FAIRGATE, *map(str, words)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def apart(module_lab):
    gateway = module_lab.gateway(APART + model_block("m", module_lab.scripted().url))
    admin_of(gateway)
    return gateway


@pytest.mark.parametrize(
    "path", ["/admin/keys", "/admin/login", "/ui", "/scim/v2/Users", "/metrics", "/admin/keys/"]
)
def test_the_clients_listener_has_no_route_for_operators(apart, path):
    answer = apart.http.get(path, headers=bearer(MASTER_KEY))
    assert (answer.status_code, answer.json()["error"]["code"]) == (404, "no_route")


def test_each_listener_serves_its_own_and_both_serve_health(apart):
    assert apart.post(CHAT, body_for(CHAT)).is_success
    assert apart.admin.post(CHAT, json=body_for(CHAT), headers=bearer(apart.key())).is_error
    assert apart.admin.post("/mcp").json()["error"]["code"] == "no_route"
    assert apart.admin.get("/metrics").is_success
    for path in ("/healthz", "/livez", "/readyz"):
        assert apart.http.get(path).json() == apart.admin.get(path).json() == {"status": "ok"}


def test_probes_answer_any_network_unless_routes_says_otherwise(apart, lab):
    afar = {"x-forwarded-for": "192.0.2.1"}
    paths = ("/livez", "/readyz", "/healthz")
    assert [apart.http.get(path, headers=afar).status_code for path in paths] == [200, 200, 403]
    closed = lab.gateway("routes {\n healthz { allow = [] }\n}")
    assert {closed.http.get(path).status_code for path in paths} == {403}


def test_admin_commands_call_the_admin_listener(apart, tmp_path):
    assert "a1" in fairgate("teams", "list", "-c", apart.config).stdout
    port = free_port()
    stopped = write_config(tmp_path, f'admin_listen = "127.0.0.1:{port}"')
    assert f":{port}" in fairgate("teams", "list", "-c", stopped).stderr


def test_one_address_for_both_is_refused(tmp_path):
    config = write_config(tmp_path, 'admin_listen = "127.0.0.1:8080"')
    config.write_text(config.read_text().replace(':0"', ':8080"'))
    assert "this is the address of listen" in fairgate("check-config", "-c", config).stderr


def issue(cert, key):
    pair = AUTHORITY.issue_cert("127.0.0.1")
    pair.cert_chain_pems[0].write_to_path(cert)
    pair.private_key_pem.write_to_path(key)
    return ssl.PEM_cert_to_DER_cert(cert.read_text())


def shown_by(url):
    with TRUST.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as connection:
        connection.connect(("127.0.0.1", httpx.URL(url).port))
        return connection.getpeercert(binary_form=True)


def test_sighup_renews_the_certificate_and_a_bad_pair_leaves_the_old_one(lab):
    cert, key = lab.path("cert"), lab.path("key")
    first = issue(cert, key)
    tls = f'tls {{\ncert_file = "{cert}"\nkey_file = "{key}"\n}}'
    gateway = lab.gateway(APART + tls, http={"verify": TRUST})
    urls = [gateway.url, admin_of(gateway, verify=TRUST).base_url]
    assert set(map(shown_by, urls)) == {first}
    second = issue(cert, key)
    assert reload(gateway)
    assert set(map(shown_by, urls)) == {second}
    issue(cert, lab.path("lost key"))
    assert not reload(gateway)
    assert set(map(shown_by, urls)) == {second}
    third = issue(moved := lab.path("moved"), key)
    gateway.config.write_text(gateway.config.read_text().replace(str(cert), str(moved)))
    assert reload(gateway)
    assert set(map(shown_by, urls)) == {third}
    assert gateway.http.get("/livez").is_success  # an idle connection must not hold up the drain
    assert gateway.stop() == 0
    assert "outlasted" not in gateway.output()


def test_a_sidecar_renews_its_certificate_too(lab):
    cert, key = lab.path("cert"), lab.path("key")
    issue(cert, key)
    exporter = lab.own(Exporter(lab.path("own"), LOCAL, "--cert-file", cert, "--key-file", key))
    second = issue(cert, key)
    reload(exporter)
    assert shown_by(exporter.url) == second
    issue(cert, lab.path("lost key"))
    reload(exporter)
    assert shown_by(exporter.url) == second
    assert "the old pair stays" in exporter.output()


def test_during_the_delay_it_is_alive_and_serves_but_is_not_ready(lab):
    gateway = lab.gateway(model_block("m", lab.scripted().url) + 'limits { drain_delay = "1h" }')
    gateway.key()
    gateway.process.terminate()
    until(lambda: gateway.http.get("/readyz").json() == {"status": "draining"}, "the drain")
    paths = ("/readyz", "/livez", "/healthz")
    assert [gateway.http.get(path).status_code for path in paths] == [503, 200, 200]
    for answer in (gateway.post(CHAT, body_for(CHAT)), gateway.admin.get("/admin/keys")):
        assert (answer.status_code, answer.headers["connection"]) == (200, "close")
    assert gateway.stop() == 0  # a second signal ends the delay


def test_a_request_that_follows_a_kept_alive_answer_is_served_in_a_drain(lab):
    upstream, go_on = lab.scripted(), threading.Event()
    upstream.will(send(SSE_HEAD, *EVENTS[:2], lambda _: go_on.wait(30), *EVENTS[2:], LAST_CHUNK))
    gateway = lab.gateway(APART + model_block("m", upstream.url))
    admin, connection = admin_of(gateway), http.client.HTTPConnection("127.0.0.1", gateway.port)
    headers = bearer(gateway.key())
    connection.request("POST", CHAT, json.dumps(body_for(CHAT) | {"stream": True}), headers)
    stream = connection.getresponse()
    gateway.process.terminate()
    until(lambda: admin.get("/readyz").status_code == 503, "the drain")
    assert admin.get("/metrics").is_success
    go_on.set()
    assert b"[DONE]" in stream.read()
    connection.auto_open = False
    connection.request("GET", "/v1/models", headers=headers)
    answer = connection.getresponse()
    assert (answer.status, answer.headers["connection"]) == (200, "close")
    assert gateway.process.wait(30) == 0
