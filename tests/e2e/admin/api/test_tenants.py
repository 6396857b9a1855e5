"""Organisations, teams and projects, and how their keys follow them."""

from concurrent.futures import ThreadPoolExecutor

from tests.e2e.admin.api.office import refusal
from tests.support.processes import bearer


def test_disabling_reaches_everything_below_and_nothing_beside(office):
    org = office.org()
    team, sibling = office.team(org), office.team(org)
    project = office.project(team)
    dean = office.user("org_admin", org=org)
    keys = [office.key(team, project=project), office.key(team), office.key(sibling), office.key()]
    assert office.status(*keys) == [200] * 4

    office.ok(f"DELETE /teams/{team}/projects/{project}")
    assert office.status(*keys) == [401, 200, 200, 200]
    assert refusal(office.call("POST /keys", {"team": team, "project": project})) == (
        409,
        "project",
    )
    office.ok(f"DELETE /teams/{team}")
    assert office.status(*keys) == [401, 401, 200, 200]
    assert refusal(office.call("POST /keys", {"team": team})) == (409, "team")
    assert office.ok(f"DELETE /orgs/{org}")["share"] == 0
    assert office.status(*keys) == [401, 401, 401, 200]
    assert all(team["disabled_at"] for team in office.ok("GET /teams", org=org)["teams"])
    assert office.ok("GET /whoami", by=dean)["roles"] == []
    assert refusal(office.call("POST /teams", {"name": team, "org": org})) == (409, "org")

    office.ok("POST /orgs", {"name": org})
    office.ok("POST /teams", {"name": team, "org": org}, dean)
    office.ok(f"POST /teams/{team}/projects", {"name": project}, dean)
    assert office.status(*keys, office.key(team, project=project)) == [401, 401, 401, 200, 200]


def test_no_key_outlives_a_team_that_is_disabled_while_it_is_made(office):
    team = office.team()
    calls = [("POST /keys", {"team": team})] * 24
    calls[12] = (f"DELETE /teams/{team}", None)
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda call: office.call(*call), calls))
    assert {answer.status_code for answer in answers} <= {200, 201, 409}
    made = [answer.json() for answer in answers if answer.status_code == 201]
    assert set(office.status(*made)) == {401}
    assert all(key["revoked_at"] for key in office.ok("GET /keys", team=team)["keys"])


def test_a_team_name_cannot_be_taken_over(office):
    dean, disabled = office.user("org_admin", org="south"), office.team("north")
    office.ok(f"DELETE /teams/{disabled}")
    before = office.state()
    for name in ("optics", "geology", disabled):
        response = office.call("POST /teams", {"name": name, "org": "south"}, dean)
        assert refusal(response) == (409, "name")
        assert "north" not in response.text
    assert office.state() == before


def test_a_model_list_applies_to_the_next_request(office):
    team = office.team()
    key = office.key(team)
    assert office.status(key) == [200]
    assert office.ok(f"PUT /teams/{team}/models", {"models": ["other"] * 2}) == {
        "models": ["other"]
    }
    assert office.status(key) + office.status(key, model="other") == [404, 200]
    offered = office.gateway.http.get("/v1/models", headers=bearer(key["key"])).json()["data"]
    assert [model["id"] for model in offered] == ["other"]
    office.ok(f"PUT /teams/{team}/models", {"models": []})
    assert office.status(key) == [200]


def test_a_teams_admin_chooses_only_among_the_models_that_it_was_granted(office):
    team = office.team()
    head, dean = office.user("team_admin", team=team), office.user("org_admin", org="north")
    key, line = office.key(team), f"PUT /teams/{team}/models"

    def offered_after(by, *models):
        office.ok(line, {"models": models}, by)
        listing = office.gateway.http.get("/v1/models", headers=bearer(key["key"]))
        return [model["id"] for model in listing.json()["data"]]

    assert refusal(office.call(line, {"models": ["m", "paid"]}, head)) == (403, "models")
    assert offered_after(head, "m") == ["m"]
    assert offered_after(head) == ["m", "other"]

    assert offered_after(dean, "m", "paid") == ["m", "paid"]
    assert refusal(office.call(line, {"models": ["other"]}, head)) == (403, "models")
    assert offered_after(head, "m") == ["m"]
    assert office.ok(f"GET /teams/{team}", by=head)["granted_models"] == ["m", "paid"]
    assert offered_after(head, "paid") == ["paid"]
    assert offered_after(head) == ["m", "paid"]

    assert offered_after(head, "m") == offered_after(dean, "m") == ["m"]
    assert refusal(office.call(line, {"models": ["paid"]}, head)) == (403, "models")


def test_every_allow_list_must_match(office):
    org = office.org()
    team = office.team(org)
    key = office.key(team)
    addresses = ["10.1.1.1", "10.1.2.1", "10.2.0.1", "192.0.2.1", "2001:db8::1"]

    def admitted_after(kind, name, *cidrs):
        office.ok("PUT /allowlists", {"kind": kind, "name": name, "cidrs": cidrs})
        answers = {address: office.chat(key, address=address) for address in addresses}
        refusals.update(
            (answer.status_code, answer.json()["error"]["message"])
            for answer in answers.values()
            if not answer.is_success
        )
        return [address for address, answer in answers.items() if answer.is_success]

    refusals = set()
    assert admitted_after("org", org) == addresses
    assert admitted_after("org", org, "10.0.0.0/8", "2001:DB8::/32") == [
        *addresses[:3],
        addresses[4],
    ]
    assert admitted_after("team", team, "10.1.0.0/16", "192.0.2.1") == addresses[:2]
    assert admitted_after("key", key["id"], "10.1.1.1", "10.2.0.1") == addresses[:1]
    assert admitted_after("team", team) == [addresses[0], addresses[2]]
    assert [status for status, _ in refusals] == [403]
    assert office.ok("GET /allowlists", by=office.user("viewer", org=org))["allowlists"] == [
        {"kind": "key", "name": key["id"], "cidrs": ["10.1.1.1/32", "10.2.0.1/32"]},
        {"kind": "org", "name": org, "cidrs": ["10.0.0.0/8", "2001:db8::/32"]},
    ]


def test_a_budget_is_set_raised_and_removed(office):
    team = office.team()
    project = office.project(team)
    head, key = office.user("team_admin", team=team), office.key(team, project=project)
    scope = {"kind": "project", "name": f"{team}/{project}"}
    office.ok("PUT /budgets", scope | {"unit": "tokens", "max_cost": 1}, head)
    assert office.status(key, key) == [200, 429]
    (listed,) = office.ok("GET /budgets", by=head)["budgets"]
    raised = scope | {"amount": 10_000, "expires_at": listed["resets_at"]}
    assert office.ok("POST /budgets/increase", raised, head)["limit"] == 10_001
    assert office.status(key) == [200]
    office.ok("DELETE /budgets", by=head, **scope)
    assert office.ok("GET /budgets", by=head)["budgets"] == []
