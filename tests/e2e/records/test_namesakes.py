"""Reports keep apart what has the same name."""

import csv
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from tests.e2e.admin.console.visitor import Visitor
from tests.support.processes import FAIRGATE, model_block
from tests.support.wire import CHAT, body_for

REQUESTS = {"a1": 1, "a2": 2, "b1": 3}


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def gateway(request, module_lab):
    settings = model_block("m", module_lab.scripted().url)
    if request.param == "postgres":
        settings += module_lab.store(request.getfixturevalue("postgres"))
    gateway = module_lab.gateway(settings)
    for team, count in REQUESTS.items():
        gateway.admin.post(f"/admin/teams/{team}/projects", json={"name": "thesis"})
        use(gateway, gateway.new_key(team, project="thesis"), count)
        use(gateway, gateway.new_key(team), 1)
    return gateway


def use(gateway, key, count):
    for _ in range(count):
        assert gateway.post(CHAT, body_for(CHAT), key["key"]).is_success
    gateway.spent_by(key, count)


def periods():
    """One that is read from the roll-ups, and one from the records."""
    now, hour = datetime.now(UTC), timedelta(hours=1)
    return {}, {"from": (now - hour).isoformat(), "to": (now + hour).isoformat()}


def theses(rows):
    return {row.get("team"): int(row["requests"]) for row in rows if row["project"] == "thesis"}


def test_three_projects_with_one_name_are_three_rows_in_every_format(gateway):
    for period in periods():
        for groups in ("project", "tag,project", "project,team"):
            assert theses(gateway.spend(group_by=groups, **period)) == REQUESTS
    assert len(gateway.spend(group_by="project")) == 4
    for form, delimiter in ("csv", ","), ("parsable2", "|"):
        text = gateway.admin.get(f"/admin/spend?group_by=project&format={form}").text
        assert text.startswith(f"project{delimiter}requests")
        assert theses(csv.DictReader(text.splitlines(), delimiter=delimiter)) == REQUESTS
    export = [*FAIRGATE, "export", "-c", str(gateway.config), "--group-by=project"]
    printed = subprocess.run(export, capture_output=True, text=True, check=True).stdout
    assert theses(csv.DictReader(printed.splitlines())) == REQUESTS


def test_the_console_names_each_project_with_its_team(gateway):
    text = Visitor(gateway).get("/ui/spend", group_by="project").text
    assert all(f"{team}/thesis" in text for team in REQUESTS)


def test_a_team_that_takes_a_disabled_teams_name_inherits_nothing(gateway):
    gateway.admin.post("/admin/teams", json={"name": "lab", "org": "a"})
    use(gateway, gateway.new_key("lab"), 2)
    for budget in {"kind": "team", "name": "lab"}, {"kind": "tag", "name": "t", "teams": ["lab"]}:
        assert gateway.admin.put("/admin/budgets", json=budget | {"max_cost": 0}).is_success
    assert gateway.admin.delete("/admin/teams/lab").is_success
    gateway.stop()
    text = gateway.config.read_text()
    gateway.config.write_text(text.replace('team "b1"', 'team "lab" {}\nteam "b1"'))
    gateway.start()
    gateway.admin.post("/admin/teams", json={"name": "lab", "org": "b"})

    use(gateway, gateway.new_key("lab"), 1)
    for period in periods():
        rows = {row["team"]: row["requests"] for row in gateway.spend(group_by="team", **period)}
        assert (rows["a/lab"], rows["lab"]) == (2, 1)
    (left,) = gateway.admin.get("/admin/budgets").json()["budgets"]
    assert (left["kind"], left["teams"]) == ("tag", [])
    budget = {"kind": "team", "name": "lab", "unit": "tokens", "max_cost": 99}
    assert gateway.admin.put("/admin/budgets", json=budget).json()["spent"] == 37
