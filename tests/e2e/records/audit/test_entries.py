"""What admin requests leave in the log, and who may read it."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.admin.api.office import open_office, postgres_block, unique
from tests.e2e.records.audit.officer import entries, fairgate, reload
from tests.support.processes import MASTER_KEY, bearer
from tests.support.waiting import until
from tests.support.wire import CHAT


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def office(request, module_lab):
    store = ""
    if request.param == "postgres":
        store = postgres_block(module_lab, request.getfixturevalue("postgres"))
    office = open_office(module_lab, store + 'routes {\nadmin { allow = ["127.0.0.0/8"] }\n}')
    yield office
    assert office.ok("POST /audit/verify")["ok"]
    assert "Traceback" not in office.gateway.output()


def entry_of(office, response):
    (entry,) = office.ok("GET /audit", request_id=response.headers["x-request-id"])
    return entry


def everything(office):
    found = []
    while page := entries(office.gateway, **{"from": len(found) + 1}):
        found += page
    return found


def test_a_change_is_one_entry_with_its_request_and_both_states(office):
    admin, team = office.user("org_admin", org="north"), office.team()
    budget = {"kind": "team", "name": team, "max_cost": 10}
    office.ok("PUT /budgets", budget)
    headers = bearer(admin["token"]) | {"x-request-id": team, "x-forwarded-for": "127.1.2.3"}
    response = office.gateway.http.put(
        "/admin/budgets", json=budget | {"max_cost": 2.5}, headers=headers
    )
    entry = entry_of(office, response)
    expected = {
        "kind": "admin",
        "action": "PUT /admin/budgets",
        "change": "budget.set",
        "actor": admin["id"],
        "actor_name": admin["name"],
        "target": "/admin/budgets",
        "org": "north",
        "team": team,
        "request_id": team,
        "address": "127.1.2.3",
        "status": 200,
    }
    assert {name: entry[name] for name in expected} == expected
    detail = entry["detail"]
    assert detail["roles"] == [{"role": "org_admin", "org": "north", "team": None}]
    assert detail["body"] == budget | {"max_cost": 2.5}
    assert (detail["before"]["max_cost"], detail["after"]["max_cost"]) == (10, 2.5)

    entry = entry_of(office, office.call("DELETE /budgets", kind="team", name=team))
    assert entry["target"] == f"/admin/budgets?kind=team&name={team}"


def test_refusals_and_requests_that_change_nothing_are_recorded_and_reads_are_not(office):
    member, key = office.user("member", team="optics"), office.key("lasers")
    refused = entry_of(office, office.call(f"DELETE /keys/{key['id']}", by=member))
    assert (refused["status"], refused["detail"]["error"]) == (403, "forbidden")
    assert (refused["target"], refused["team"]) == (f"/admin/keys/{key['id']}", "lasers")
    wrong = {"kind": "team", "name": "optics", "max_cost": "NaN"}
    entry = entry_of(office, office.call("PUT /budgets", wrong))
    assert (entry["status"], entry["detail"]["body"]) == (400, wrong | {"max_cost": "[withheld]"})
    first, again = (entry_of(office, office.call(f"DELETE /keys/{key['id']}")) for _ in "12")
    assert (first["change"], again["change"], again["status"]) == ("key.revoked", "", 200)
    office.ok("GET /keys")
    office.ok("POST /audit/verify")
    assert office.ok("GET /audit", order="desc", limit=1) == [again]


def test_no_entry_holds_a_secret_a_prompt_or_a_name(office):
    name = unique("lovelace")
    user = office.user("member", name=name, team="optics")
    key = office.key(owner=name, name=f"{name}'s laptop")
    token = office.ok(f"POST /users/{name}/tokens", {"name": f"of {name}"})
    rotated = office.ok(f"POST /keys/{key['id']}/rotate", by=user)
    chat = {"model": "m", "messages": [{"role": "user", "content": "a private prompt"}]}
    assert office.gateway.post(CHAT, chat, rotated["key"]).status_code == 200
    office.ok("POST /keys", {"team": "optics", "tags": [rotated["key"]]})
    for text in (name, f"{name}-typo", key["key"], MASTER_KEY, "nul\0"):
        slips = [
            ("POST /users", {"name": text + "!"}),
            ("POST /keys", {"team": text, "owner": text, "tags": [text]}),
            ("POST /keys", {"team": "optics", text: 1}),
            ("POST /teams", {"name": "x", "org": text}),
            (f"DELETE /keys/{text.replace(chr(0), '%00')}", None),
            (f"PUT /users/{text.replace(chr(0), '%00')}/roles", {"role": "member", "team": text}),
        ]
        for line, body in slips:
            assert 400 <= entry_of(office, office.call(line, body))["status"] < 500
    removal = entry_of(office, office.call(f"DELETE /users/{name}"))
    assert removal["target"] == f"/admin/users/{user['id']}"

    listed = everything(office)
    assert any(entry["actor_name"] == name for entry in listed)
    chain = json.dumps([entry | {"actor_name": None} for entry in listed])
    secrets = (user["token"], token["token"], key["key"], rotated["key"], MASTER_KEY)
    for private in (name, "private prompt", *secrets):
        assert private not in chain


def test_an_organisations_admins_see_its_entries_and_little_of_outsiders(office):
    org = office.org()
    team, admin = office.team(org), office.user("org_admin", org=org)
    outsider = office.user("org_admin", org="south")
    office.key(team, by=admin)
    office.call(f"DELETE /teams/{team}", by=outsider)
    seen = office.ok("GET /audit", by=admin)
    changes = ["org.created", "team.created", "role.granted", "key.created", ""]
    assert [(entry["org"], entry["change"]) for entry in seen] == [(org, each) for each in changes]
    own, foreign = seen[-2:]
    assert (own["actor_name"], own["address"]) == (admin["name"], "127.0.0.1")
    assert (foreign["actor"], foreign["status"]) == (outsider["id"], 403)
    assert (foreign["actor_name"], foreign["address"], foreign["detail"]["roles"]) == (
        None,
        None,
        [],
    )
    assert office.ok("GET /audit", by=admin, org="south") == []
    assert office.ok("GET /audit", by=admin, actor=outsider["name"]) == []
    assert len(office.ok("GET /audit", actor=outsider["name"])) == 1


def test_refusals_do_not_tell_an_admin_what_exists_elsewhere(office):
    org = office.org()
    team, admin = office.team(org), office.user("org_admin", org=org)

    def traces(guess):
        start = office.ok("GET /audit", order="desc", limit=1)[0]["seq"] + 1
        office.call("POST /teams", {"name": "x", "org": guess}, by=admin)
        office.call("PUT /budgets", {"kind": "org", "name": guess, "max_cost": 1}, by=admin)
        office.call(f"DELETE /orgs/{guess}", by=admin)
        office.call("POST /keys", {"team": team, "project": guess}, by=admin)
        seen = office.ok("GET /audit", by=admin, **{"from": start})
        return [(entry["target"], entry["detail"]["body"]) for entry in seen]

    expected = [("/admin/keys", {"team": team, "project": "[withheld]"})]
    assert traces("south") == traces("nowhere") == expected


def test_a_client_that_leaves_is_recorded(office):
    request_id = unique("left")
    with socket.create_connection(("127.0.0.1", office.gateway.port)) as client:
        client.sendall(
            f"POST /admin/orgs HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {MASTER_KEY}\r\n"
            f"X-Request-Id: {request_id}\r\nExpect: 100-continue\r\n"
            "Content-Length: 9\r\n\r\n".encode()
        )
        assert b" 100 " in client.recv(100)
    (entry,) = until(lambda: office.ok("GET /audit", request_id=request_id))
    assert (entry["actor"], entry["status"]) == ("master", 499)


def test_the_audit_listing_is_filtered_and_paged(office):
    key = office.key()
    office.ok(f"POST /keys/{key['id']}/rotate")
    created, rotated = office.ok("GET /audit", target=key["id"])
    for action in ("key.rotated", "POST /admin/keys/{key_id}/rotate"):
        assert office.ok("GET /audit", action=action, since=created["time"]) == [rotated]
    assert office.ok("GET /audit", target=key["id"], status=201, kind="admin") == [created]
    assert office.ok("GET /audit", target=key["id"], until=created["time"]) == []
    assert office.ok("GET /audit", limit=1, **{"from": created["seq"]}) == [created]
    assert office.ok("GET /audit", team="nul\0") == []
    for wrong in ({"limit": 201}, {"kind": "x"}, {"from": 2**63}, {"since": "today"}):
        assert office.call("GET /audit", **wrong).status_code == 400


def test_the_list_command_pages_in_both_directions(office):
    with ThreadPoolExecutor(16) as pool:  # which share their commits
        list(pool.map(office.gateway.admin.delete, ["/admin/orgs/none"] * 210))
    last = office.ok("GET /audit", order="desc", limit=1)[0]["seq"]

    def listed(*options):
        command = ("audit", "list", "--url", office.gateway.url, *options)
        result = fairgate(*command, env={"FAIRGATE_TOKEN": MASTER_KEY})
        assert result.exit_code == 0, result.output
        return result.stdout

    def seqs(*options):
        return [entry["seq"] for entry in json.loads(listed("--json", *options))["entries"]]

    assert seqs("--limit", 205) == list(range(last - 204, last + 1))
    assert seqs("--from", 2, "--limit", 9999, "--since", "24h") == list(range(2, last + 1))
    assert seqs("--until", "2001-01-01") == []
    assert "gateway.started" in listed("--kind", "system")


def test_requests_without_a_token_are_recorded_within_a_bound(lab):
    gateway = open_office(lab, 'routes {\nadmin { allow = ["127.0.0.0/8"] }\n}').gateway

    def knock(address):
        return gateway.http.delete("/admin/users/ada", headers={"x-forwarded-for": address})

    assert knock("192.0.2.1").status_code == 403
    assert {knock("127.0.0.2").status_code for _ in range(30)} == {401}
    for number in range(70):
        knock(f"127.0.1.{number}")
    gateway.stop()
    gateway.start()
    found = entries(gateway, actor="anonymous")
    assert (found[0]["status"], found[0]["detail"]["error"]) == (403, "forbidden_network")
    assert {entry["target"] for entry in found} == {"/admin/users/[withheld]"}
    assert (len(found), sum(entry["address"] == "127.0.0.2" for entry in found)) == (60, 10)
    assert entries(gateway, action="admin.refusals_omitted")[0]["detail"] == {"count": 41}


def test_starts_stops_and_reloads_show_what_changed_and_no_secret(lab):
    hook = 'alerts { webhook_url = "{}/hooks/hunter2" }'.replace("{}", lab.scripted().url)
    gateway = open_office(lab, hook).gateway
    reload(gateway, "capacity = 16", "capacity = 32")
    reload(gateway, "hunter2", "hunter3")
    reload(gateway, "capacity = 32", 'capacity = "hunter4"', "failed")
    (gateway.config.parent / "engine.key").write_text("hunter5")
    reload(gateway, '"hunter4"', "32")
    until(lambda: entries(gateway, action="gateway.secrets_changed"))
    gateway.stop()
    gateway.config.write_text(gateway.config.read_text().replace("0.25", "0.125"))
    gateway.start()

    own = entries(gateway, actor="gateway")
    assert "hunter" not in json.dumps(own)
    details = {}
    for entry in own:
        details.setdefault(entry["action"].removeprefix("gateway."), []).append(entry["detail"])
    first, second = (detail["changes"] for detail in details["started"])
    assert first["master_key_file"] == {"before": None, "after": "file:[withheld]"}
    assert second == {"org[south].share": {"before": "0.25", "after": "0.125"}}
    capacity, webhook, nothing = (detail["changes"] for detail in details["reloaded"])
    assert capacity == {"pool[gpus].capacity": {"before": 16, "after": 32}}
    assert (list(webhook), nothing) == (["alerts.webhook_url"], {})
    line = gateway.config.read_text().partition("capacity")[0].count("\n") + 1
    assert details["reload_failed"] == [{"error": "ConfigError", "lines": [line]}]
    assert details["secrets_changed"] == [{"secrets": ["upstream_keys"]}]
    assert details["stopped"] == [None]
