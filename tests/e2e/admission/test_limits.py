"""Rate limits, policies, tags, model lists and networks."""

import pytest

from tests.support.processes import MASTER_KEY, bearer, model_block
from tests.support.scripted import hang, http_answer, send
from tests.support.waiting import until
from tests.support.wire import CHAT, COUNT_TOKENS, body_for, connect, request_bytes


def code(response):
    return response.status_code, response.json().get("error", {}).get("code")


def test_requests_per_minute(gateway):
    key = gateway.new_key(rpm=2)["key"]
    first, second = (
        gateway.post(CHAT, body_for(CHAT), key),
        gateway.post(COUNT_TOKENS, body_for(COUNT_TOKENS), key),
    )
    third = gateway.post(CHAT, body_for(CHAT, stream=True), key)
    assert [each.headers["x-ratelimit-remaining-requests"] for each in (first, second, third)] == [
        "1",
        "0",
        "0",
    ]
    assert first.headers["x-ratelimit-limit"] == first.headers["x-ratelimit-limit-requests"] == "2"
    assert code(third) == (429, "rate_limit_exceeded")
    assert 1 <= int(third.headers["retry-after"]) <= 30
    assert "x-ratelimit-limit" not in gateway.post(CHAT, body_for(CHAT)).headers


def test_tokens_per_minute_count_what_was_generated(gateway):
    key = gateway.new_key(tpm=100)["key"]
    assert gateway.post(CHAT, body_for(CHAT, "[tokens=200]", stream=True), key).is_success
    refused = gateway.post(CHAT, body_for(CHAT), key)
    assert (code(refused), refused.headers["x-ratelimit-remaining-tokens"]) == (
        (429, "rate_limit_exceeded"),
        "0",
    )


def test_requests_in_flight(gateway, upstream):
    key = gateway.new_key(max_inflight=1)["key"]
    upstream.will(hang)
    with connect(gateway, request_bytes(CHAT, key, body_for(CHAT, model="scripted"))):
        until(lambda: upstream.seen)
        assert "in flight" in gateway.post(CHAT, body_for(CHAT), key).json()["error"]["message"]
    gateway.assert_nothing_held()
    assert gateway.post(CHAT, body_for(CHAT, model="nope"), key).status_code == 404
    assert gateway.post(CHAT, body_for(CHAT), key).is_success


RULES = """
tags { allowed = ["grant-1", "grant-2"] }
limits { max_body_bytes = 2000 }
policy "attributed" {
  teams = ["a1"]
  require = ["user", "metadata.project"]
  require_tags = true
}
policy "roomy" {
  max_body_bytes = 100000
  max_response_bytes = 2000
}
"""
TAGGED = {"x-fairgate-tags": "grant-1"}


@pytest.fixture(scope="module")
def ruled(module_lab):
    upstream = module_lab.scripted()
    return module_lab.gateway(
        model_block("m", upstream.url) + model_block("other", upstream.url) + RULES
    ), upstream


@pytest.mark.parametrize("empty", [None, "", "  ", [], {}])
def test_a_policy_names_everything_that_is_missing(ruled, empty):
    response = ruled[0].post(CHAT, body_for(CHAT, user=empty, metadata=empty))
    assert code(response) == (400, "policy")
    assert response.json()["error"]["message"].endswith(
        "requires: user, metadata.project, a request tag."
    )


def test_a_request_that_meets_the_policy_passes_and_other_teams_need_not(ruled):
    gateway, _ = ruled
    assert gateway.post(
        CHAT, body_for(CHAT, user="u", metadata={"project": 0}), headers=TAGGED
    ).is_success
    assert gateway.post(CHAT, body_for(CHAT), gateway.key("b1")).is_success


def test_a_keys_own_policy_replaces_its_teams_and_the_size_limits(ruled):
    gateway, upstream = ruled
    large, key = body_for(CHAT, "x" * 5000), gateway.new_key(policy="roomy")["key"]
    assert code(gateway.post(CHAT, large, gateway.key("b1"))) == (413, "body_too_large")
    assert gateway.post(CHAT, large, key).is_success
    upstream.will(send(http_answer(200, b'{"choices":"%b"}' % (b"x" * 3000))))
    assert "limit of 2000 bytes" in gateway.post(CHAT, large, key).text


def test_tags_come_from_the_key_and_the_header(ruled):
    gateway, _ = ruled
    key = gateway.new_key("a2", tags=["grant-2", "own"])
    assert gateway.post(
        CHAT, body_for(CHAT), key["key"], {"x-fairgate-tags": "grant-1, grant-2,"}
    ).is_success
    rows = [row for row in gateway.spend(group_by="key,tag") if row["key"] == key["id"]]
    assert [(row["tag"], row["requests"]) for row in rows] == [
        ("grant-1", 1),
        ("grant-2", 1),
        ("own", 1),
    ]
    for tags, said in (("own", "not an allowed"), (",".join("abcdefghi"), "at most 8")):
        refused = gateway.post(CHAT, body_for(CHAT), key["key"], {"x-fairgate-tags": tags})
        assert (refused.status_code, said in refused.text) == (400, True)


def test_a_model_outside_the_teams_list_does_not_exist_for_it(ruled):
    gateway, _ = ruled
    key = gateway.key("b1")
    assert gateway.post(CHAT, body_for(CHAT, model="other"), key).is_success
    assert gateway.admin.put("/admin/teams/b1/models", json={"models": ["m"]}).is_success
    assert code(gateway.post(CHAT, body_for(CHAT, model="other"), key)) == (404, "model_not_found")
    assert [
        model["id"] for model in gateway.http.get("/v1/models", headers=bearer(key)).json()["data"]
    ] == ["m"]
    assert gateway.http.get("/v1/models/other", headers=bearer(key)).status_code == 404


def test_the_configurations_rate_applies_to_keys_without_their_own(lab):
    gateway = lab.gateway(
        "rate_limit_rpm = 2\nrate_limit_burst = 1" + model_block("m", lab.scripted().url)
    )
    for key, served in ((gateway.key(), 1), (gateway.new_key(rpm=3)["key"], 3)):
        assert sum(gateway.post(CHAT, body_for(CHAT), key).is_success for _ in range(5)) == served


NETWORKS = """
trusted_proxies = ["127.0.0.1"]
auth_failures_per_minute = 2
routes {
  inference { allow = ["198.51.100.0/24", "203.0.113.0/24"] }
  admin { allow = ["127.0.0.1", "192.0.2.0/24"] }
  metrics { allow = ["192.0.2.9"] }
}
"""


def test_networks_are_judged_by_the_client_behind_a_trusted_proxy(lab):
    gateway = lab.gateway(NETWORKS + model_block("m", lab.scripted().url))
    key = gateway.new_key()

    def status(path, secret, forwarded):
        return gateway.http.get(
            path, headers=bearer(secret) | {"x-forwarded-for": forwarded}
        ).status_code

    assert status("/v1/models", key["key"], "198.51.100.7") == 200
    assert status("/v1/models", key["key"], "198.51.100.7, 192.0.2.1") == 403
    assert [status("/admin/fairshare", MASTER_KEY, at) for at in ("192.0.2.1", "198.51.100.7")] == [
        200,
        403,
    ]
    assert [status("/metrics", "x", at) for at in ("192.0.2.9", "192.0.2.1")] == [200, 403]
    assert gateway.post(CHAT, body_for(CHAT), key["key"]).status_code == 403

    allowed = {"kind": "key", "name": key["id"], "cidrs": ["203.0.113.0/24"]}
    assert gateway.admin.put("/admin/allowlists", json=allowed).is_success
    assert [status("/v1/models", key["key"], at) for at in ("203.0.113.1", "198.51.100.7")] == [
        200,
        403,
    ]

    # One client's guessing does not lock out the others behind the proxy.
    assert [status("/v1/models", f"fg-{n}", "198.51.100.7") for n in range(3)] == [401, 401, 429]
    assert status("/v1/models", gateway.new_key()["key"], "198.51.100.8") == 200
