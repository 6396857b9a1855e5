"""Exporting and erasing a person."""

import json

from tests.e2e.admin.api.office import refusal, unique
from tests.e2e.records.audit.officer import fairgate
from tests.e2e.tenancy.identity.campus import ENTERPRISE, USER, on_each_store
from tests.support.waiting import until

ADDRESS = "198.51.100.77"


def cli(gateway, *words):
    key = gateway.config.with_name("master.key")
    done = fairgate("users", *words, "--url", gateway.url, "--token-file", key)
    assert done.exit_code == 0, done.output
    return done.stdout


@on_each_store
def test_a_person_is_exported_and_then_erased(campus):
    name, scim = unique("zelda") + "@example.org", campus.scim
    scim_id = scim.user(name, displayName="Zelda Quill", emails=[{"value": "zq@example.org"}])
    manager = {ENTERPRISE: {"manager": {"value": scim_id}}}
    report = scim.user(unique("report"), schemas=[USER, ENTERPRISE], **manager)
    scim.members("Add", "Lab Optics", scim_id)
    browser = campus.browser(subject := unique("sub-zq"), preferred_username=name)
    browser.headers["x-forwarded-for"] = ADDRESS
    browser.headers["cookie"] = "__Host-fairgate-session=" + next(
        value for key, value in browser.cookies.items() if "session" in key
    )
    key = browser.post("/admin/keys", json={"team": "optics", "name": "my laptop"}).json()
    browser.post(f"/admin/users/{name}/tokens", json={"name": "at home"})
    campus.ok("PUT /allowlists", {"kind": "key", "name": key["id"], "cidrs": ["127.0.0.0/8"]})
    shared, unrelated = campus.key(name="for ZELDA QUILL"), campus.key(name="azq cluster")
    assert campus.status(key, campus.token(subject, preferred_username=name)) == [200, 200]
    until(lambda: len(campus.ok(f"GET /users/{name}/export")["requests"]) == 2, "the usage")

    held = json.loads(cli(campus.gateway, "export", name))
    assert held["scim"]["groups"][0].lower() == "lab optics"
    assert held["roles"][0]["team"] == "optics"
    assert [(i["source"], i["subject"]) for i in held["identities"]] == [
        ("sso", subject),
        ("jwt", subject),
    ]
    assert [len(held[part]) for part in ("sessions", "tokens", "keys", "allowlists")] == [
        1,
        1,
        2,
        1,
    ]
    assert ADDRESS in held["addresses"]
    assert sum(day["requests"] for day in held["usage"]) == 2
    actions = {entry["action"] for entry in held["audit"]}
    assert {"auth.login", "scim.user_created", "POST /admin/keys"} <= actions
    assert key["key"] not in str(held)

    user_id, spend = held["user"]["id"], campus.gateway.spend(group_by="key")
    erased = json.loads(cli(campus.gateway, "erase", name, "--yes", "--json"))
    counts = {"scim_resources": 1, "labels": 3, "allowlists": 1, "identities": 2}
    assert erased["removed"].items() >= counts.items()
    assert campus.status(key, shared) == [401, 200]
    assert browser.get("/admin/session").status_code == 401
    theirs = {each["id"] for each in held["keys"]}
    assert [r for r in campus.gateway.spend(group_by="key") if r["key"] in theirs] == [
        row for row in spend if row["key"] in theirs
    ]
    assert campus.ok("POST /audit/verify")["ok"]
    assert campus.entries(action="user.erased")[0]["detail"]["subject"] == user_id
    left = str(
        [
            campus.ok(f"GET /users/{erased['name']}/export"),
            campus.entries(),
            campus.ok("GET /keys", limit=1000),
            scim.http.get("/Users").json(),
        ]
    ).lower()
    for trace in (name, "quill", "zq@", subject, ADDRESS, "my laptop", "at home"):
        assert trace not in left
    assert unrelated["name"] in left
    assert scim_id not in scim.http.get(f"/Users/{report}").text


def test_nobody_erases_themselves(campus):
    admin = campus.user("proxy_admin")
    assert refusal(campus.call(f"POST /users/{admin['name']}/erase", by=admin)) == (409, "own_user")
    assert refusal(campus.call(f"GET /users/{admin['name']}/export", after="x")) == (400, "after")


def test_the_cli_manages_a_users_access_tokens(campus):
    token = campus.token(name := unique("verbs"))
    assert campus.status(token) == [200]
    cli(campus.gateway, "revoke-jwt", name)
    assert campus.status(token) == [401]
    cli(campus.gateway, "restore-jwt", name)
    assert campus.status(token) == [200]
