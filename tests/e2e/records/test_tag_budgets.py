"""Who may charge a tag's budget. Each answer is 37 tokens."""

import shutil
import sqlite3
from contextlib import closing
from uuid import uuid4

import openai
import pytest

from tests.e2e.admin.console.visitor import Visitor
from tests.support.processes import Gateway, bearer, model_block
from tests.support.valkey import valkey  # noqa: F401
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for
from tests.system.released.freeze import HERE, configure

TOKENS = 37
SETTINGS = 'tags { allowed = ["sent"] }\n'


@pytest.fixture(scope="module")
def pair(module_lab, postgres, valkey):  # noqa: F811
    settings = SETTINGS + model_block("m", module_lab.scripted().url, pool=None)
    settings += module_lab.store(postgres) + valkey.block("2s")
    return module_lab.gateway(settings), module_lab.gateway(settings)


@pytest.fixture
def gateway(pair):
    return pair[0]


@pytest.fixture
def tag():
    return f"grant-{uuid4().hex[:8]}"


def put(gateway, tag, requests=10, **fields):
    budget = {"kind": "tag", "name": tag, "unit": "tokens", "max_cost": requests * TOKENS}
    return gateway.admin.put("/admin/budgets", json=budget | fields)


def budget_of(gateway, tag):
    (budget,) = gateway.admin.get("/admin/budgets", params={"name": tag}).json()["budgets"]
    return budget


def statuses(gateway, key, count=1):
    return [gateway.post(CHAT, body_for(CHAT), key["key"]).status_code for _ in range(count)]


def refusal(response):
    error = response.json()["error"]
    return response.status_code, error["code"], error["param"]


def member_of(gateway, team):
    name = f"user-{uuid4().hex[:8]}"
    gateway.admin.post("/admin/users", json={"name": name})
    gateway.admin.put(f"/admin/users/{name}/roles", json={"role": "member", "team": team})
    token = gateway.admin.post(f"/admin/users/{name}/tokens").json()["token"]

    def make_key(tag):
        body = {"team": team, "tags": [tag]}
        return gateway.http.post("/admin/keys", json=body, headers=bearer(token))

    return make_key


def test_by_default_only_the_organisation_that_uses_a_tag_can_put_it_on_a_key(gateway, tag):
    gateway.new_key("a1", tags=[tag])
    assert put(gateway, tag).is_success
    stranger = member_of(gateway, "b1")
    assert stranger(tag).status_code == 403
    assert refusal(stranger(tag)) == (403, "tag_not_entitled", "tags")
    assert stranger(f"{tag}-free").status_code == 201
    assert member_of(gateway, "a2")(tag).status_code == 201
    gateway.admin.delete("/admin/budgets", params={"kind": "tag", "name": tag})
    assert stranger(tag).status_code == 201


def test_a_new_tag_goes_to_the_first_key_that_a_proxy_admin_makes(gateway, tag):
    assert put(gateway, tag, 1).json()["orgs"] == []
    assert member_of(gateway, "b1")(tag).status_code == 403
    assert statuses(gateway, gateway.new_key("a1", tags=[tag]), 2) == [200, 429]
    assert put(gateway, tag, 2).json()["orgs"] == ["a"]
    assert '"budget.entitled"' in gateway.admin.get("/admin/audit?order=desc").text


def test_a_strangers_earlier_key_and_spend_do_not_count_on_any_replica(pair, tag):
    first, second = pair
    ours, theirs = (first.new_key(team, tags=[tag]) for team in ("a1", "b1"))
    assert statuses(first, ours) + statuses(first, theirs, 2) == [200] * 3
    until(lambda: any(r["tag"] == tag for r in first.spend(group_by="tag")), "the records")
    assert refusal(put(first, tag))[::2] == (400, "orgs")
    assert put(first, tag, orgs=["a", "b"]).json()["spent"] == 3 * TOKENS
    assert statuses(second, theirs) == [200]
    assert put(first, tag, 2, orgs=["a"]).json()["spent"] == TOKENS
    assert budget_of(second, tag)["spent"] == TOKENS

    theirs = first.admin.post(f"/admin/keys/{theirs['id']}/rotate").json()
    assert statuses(first, theirs, 2) + statuses(second, theirs, 2) == [200] * 4
    assert statuses(second, ours, 2) == [200, 429]
    assert statuses(second, theirs) == [200]
    for key, shown in (ours, True), (theirs, False):
        assert (tag in first.http.get("/v1/usage", headers=bearer(key["key"])).text) == shown
        assert (tag in first.admin.get(f"/admin/keys/{key['id']}/budgets").text) == shown
    rows = second.spend(group_by="tag,org")
    assert {row["org"]: row["requests"] for row in rows if row["tag"] == tag} == {"a": 2, "b": 3}


def test_the_header_is_refused_to_a_stranger(gateway):
    def send(team):
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=gateway.key(team))
        client.chat.completions.create(**body_for(CHAT), extra_headers={"x-fairgate-tags": "sent"})

    send("b1")
    assert put(gateway, "sent", teams=["a1"]).is_success
    send("a1")
    for team in ("a2", "b1"):
        with pytest.raises(openai.PermissionDeniedError) as raised:
            send(team)
        assert raised.value.code == "tag_not_entitled"
    assert budget_of(gateway, "sent")["spent"] == TOKENS


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"orgs": ["nowhere"]}, "orgs"),
        ({"teams": ["a\0"]}, "teams"),
        ({"orgs": ["a"] * 201}, "orgs"),
        ({"kind": "team", "name": "a1", "teams": ["a1"]}, "teams"),
    ],
)
def test_a_wrong_list_is_refused(gateway, tag, fields, param):
    assert refusal(put(gateway, tag, **fields))[::2] == (400, param)


def test_the_console_sets_shows_and_keeps_the_list(gateway, tag):
    root = Visitor(gateway)
    form = {"kind": "tag", "name": tag, "max_cost": "5", "orgs": "a", "teams": "b1"}
    page = root.submit("/ui/budgets/set", **form)
    assert "a, team b1" in page.text
    change = root.get(next(link for link in page.links if "/set?" in link and tag in link))
    assert [change.field(name)["value"] for name in ("orgs", "teams")] == ["a", "b1"]


def test_a_team_that_moves_keeps_only_a_right_of_its_own_after_a_restart(lab):
    gateway = lab.gateway(model_block("m", lab.scripted().url))
    key = gateway.new_key("a2", tags=["of-org", "of-team"])
    put(gateway, "of-org", orgs=["a"])
    put(gateway, "of-team", teams=["a2"])
    assert statuses(gateway, key) == [200]
    gateway.stop()
    text = gateway.config.read_text()
    gateway.config.write_text(
        text.replace('"a2"', '"a3"').replace('team "b1"', 'team "a2" {}\nteam "b1"')
    )
    gateway.start()
    assert statuses(gateway, key) == [200]
    spent = [budget_of(gateway, tag)["spent"] for tag in ("of-org", "of-team")]
    assert spent == [TOKENS, 2 * TOKENS]


def test_a_released_budget_goes_on_capping_those_who_used_it(lab):
    folder = shutil.copytree(HERE / "0.1.0", lab.path("gateway"))
    with closing(sqlite3.connect(folder / "state/fairgate.db")) as db:
        db.executescript((folder / "fairgate.sql").read_text())
        db.executescript(
            """UPDATE api_keys SET tags = '["old"]';
            INSERT INTO budgets
            VALUES ('tag', 'old', '', 'tokens', 'day', '37', NULL, NULL, NULL);"""
        )
    gateway = lab.own(Gateway(configure(folder, lab.scripted())))
    assert budget_of(gateway, "old")["orgs"] == ["a"]
    assert statuses(gateway, gateway.new_key("a1", tags=["old"]), 2) == [200, 429]
    assert member_of(gateway, "b1")("old").status_code == 403
