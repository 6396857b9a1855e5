"""Users, tokens and roles: what they give, and what ends with them."""

import json
import socket

import pytest

from tests.e2e.admin.api.office import refusal, unique


def test_a_lab_head_runs_their_own_team(office):
    dean = office.user("org_admin", org="north")
    team = office.ok("POST /teams", {"name": unique("team"), "org": "north"}, dean)["name"]
    head = office.ok("POST /users", {"name": unique("head+lab@north.example")}, dean)
    assert head in office.ok("GET /users", by=dean)["users"]
    office.ok(f"PUT /users/{head['name']}/roles", {"role": "team_admin", "team": team}, dean)
    escaped = head["name"].replace("@", "%40").replace("+", "%2B")
    head |= {"token": office.ok(f"POST /users/{escaped}/tokens", {"name": "cli"})["token"]}
    assert head["token"].startswith("fga-")
    assert office.ok("GET /whoami", by=head) == {
        "id": head["id"],
        "name": head["name"],
        "roles": [{"role": "team_admin", "org": "north", "team": team}],
    }

    student = office.user()
    office.ok(f"PUT /users/{student['name']}/roles", {"role": "member", "team": team}, head)
    office.ok(f"POST /teams/{team}/projects", {"name": "thesis"}, head)
    key = office.key(team, student, project="thesis", tags=["b", "a", "b"], rpm=3000)
    assert (key["owner"], key["owner_id"], key["tags"]) == (
        student["name"],
        student["id"],
        ["a", "b"],
    )
    assert office.status(key) == [200]
    rows = office.ok("GET /spend", by=head, group_by="project,user,tag,day,borrowed")["rows"]
    assert [(row["project"], row["user"], row["tag"], row["requests"]) for row in rows] == [
        ("thesis", student["name"], tag, 1) for tag in "ab"
    ]


def test_a_token_works_until_it_is_revoked_and_only_on_admin_routes(office):
    user, other = office.user("proxy_admin"), office.user()
    path = f"/users/{user['name']}/tokens"
    assert office.status({"key": user["token"]}) == [401]
    assert user["token"] not in office.call(f"GET {path}").text
    through_own_path = f"DELETE /users/{other['name']}/tokens/{user['token_id']}"
    assert refusal(office.call(through_own_path, by=other)) == (404, "token_not_found")
    assert office.ok(f"DELETE {path}/{user['token_id']}", by=user)["revoked_at"]
    assert office.call("GET /whoami", by=user).status_code == 401


def test_only_a_proxy_admin_brings_a_disabled_user_back_and_with_nothing(office):
    user, dean = office.user("proxy_admin"), office.user("org_admin", org="north")
    name = user["name"]
    key = office.key(owner=name)
    assert office.status(key) == [200]
    disabled = office.ok(f"DELETE /users/{name}")
    assert office.ok(f"DELETE /users/{name}") == disabled
    assert office.status(key) == [401]

    assert refusal(office.call("POST /users", {"name": name}, dean)) == (409, "name")
    grant = office.call(f"PUT /users/{name}/roles", {"role": "viewer", "org": "north"}, dean)
    assert refusal(grant) == refusal(office.call(f"POST /users/{name}/tokens"))
    assert refusal(grant) == (409, "user_disabled")
    assert disabled in office.ok("GET /users")["users"]

    assert office.ok("POST /users", {"name": name}) == disabled | {"disabled_at": None}
    assert office.ok(f"GET /users/{name}/roles")["roles"] == []
    assert office.call("GET /whoami", by=user).status_code == 401
    assert office.status(key) == [401]


def test_keys_end_when_their_owner_leaves_the_team(office):
    user = office.user("member", team="optics")
    roles = f"/users/{user['name']}/roles"
    for role, team in [("team_admin", "optics"), ("viewer", "optics"), ("member", "lasers")]:
        office.ok(f"PUT {roles}", {"role": role, "team": team})
    personal, service = office.key(by=user, owner=user["name"]), office.key(by=user)
    elsewhere = office.key("lasers", user)

    office.ok(f"DELETE {roles}", role="team_admin", team="optics")
    assert office.status(personal, service, elsewhere) == [200, 200, 200]
    office.ok(f"DELETE {roles}", role="member", team="optics")
    assert office.status(personal, service, elsewhere) == [401, 200, 200]
    assert refusal(office.call(f"POST /keys/{personal['id']}/rotate", by=user)) == (
        409,
        "key_revoked",
    )
    assert office.call("POST /keys", {"team": "optics"}, user).status_code == 403


def test_roles_in_different_scopes_do_not_add_up(office):
    user = office.user("org_admin", org="south")
    office.ok(f"PUT /users/{user['name']}/roles", {"role": "member", "team": "optics"})
    office.ok(f"PUT /users/{user['name']}/roles", {"role": "proxy_viewer"})
    for line, body in [
        ("POST /keys", {"team": "optics", "policy": "roomy"}),
        (
            f"PUT /users/{user['name']}/roles",
            {"role": "team_admin", "org": "south", "team": "optics"},
        ),
        (f"PUT /users/{user['name']}/roles", {"role": "proxy_admin"}),
        ("PUT /budgets", {"kind": "org", "name": "south", "max_cost": 1}),
        ("DELETE /orgs/south", None),
    ]:
        assert office.call(line, body, user).status_code == 403


@pytest.mark.parametrize(
    ("line", "body"),
    [
        ("DELETE /teams/TEAM", None),
        ("GET /teams/TEAM/projects", None),
        ("GET /teams/TEAM/models", None),
        ("GET /teams?org=ORG", None),
        ("GET /keys?team=TEAM", None),
        ("POST /teams", {"name": "new", "org": "ORG"}),
        ("POST /keys", {"team": "TEAM", "project": "none"}),
        ("DELETE /keys/KEY", None),
        ("POST /keys/KEY/rotate", None),
        ("GET /users/USER/roles", None),
        ("GET /users/USER/tokens", None),
        ("POST /keys", {"team": "geology", "owner": "USER"}),
        ("PUT /allowlists", {"kind": "key", "name": "KEY", "cidrs": []}),
        ("PUT /budgets", {"kind": "team", "name": "TEAM", "max_cost": 1}),
        ("DELETE /budgets?kind=key&name=KEY", None),
    ],
)
def test_what_is_anothers_looks_like_what_does_not_exist(office, line, body):
    outsider, user = office.user("org_admin", org="south"), office.user("member", team="optics")
    real = {"TEAM": "optics", "ORG": "north", "KEY": office.key()["id"], "USER": user["name"]}

    def answer(names):
        text = json.dumps([line, body])
        for placeholder, name in names.items():
            text = text.replace(placeholder, name)
        response = office.call(*json.loads(text), by=outsider)
        told = response.json().get("error", response.json())
        return response.status_code, json.dumps(told).replace(names["USER"], "USER")

    assert answer(real) == answer(dict.fromkeys(real, "absent"))


def test_rights_that_end_while_a_body_is_held_back_are_not_used(office):
    dean, name = office.user("org_admin", org="north"), unique("team")
    body = json.dumps({"name": name, "org": "north"}).encode()
    head = (
        f"POST /admin/teams HTTP/1.1\r\nhost: gateway\r\nauthorization: Bearer {dean['token']}\r\n"
        f"content-length: {len(body)}\r\nexpect: 100-continue\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", office.gateway.port), 30) as connection:
        connection.sendall(head.encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 100")
        office.ok(f"DELETE /users/{dean['name']}/roles", role="org_admin", org="north")
        connection.sendall(body)
        assert connection.recv(4096).startswith(b"HTTP/1.1 403")
