"""The console's forms, against the operations that they call."""

import pytest

from fairgate.wire.admin.catalog import OPERATIONS
from tests.e2e.admin.console.routes import DECLARED, address, furnish, rows

WITH_FORMS = [operation for operation in OPERATIONS if operation.form]


@pytest.fixture(scope="module")
def things(office):
    return furnish(office, "north")


def controls(page):
    return {each["name"] for tag in ("input", "select", "textarea") for each in page.all(tag)}


@pytest.mark.parametrize("operation", WITH_FORMS, ids=lambda operation: operation.route)
def test_every_field_of_an_operation_is_on_its_form(root, things, operation):
    query, _ = rows(things)[1][operation.form]
    page = root.get(address(operation.form, things, query))
    assert page.status == 200
    # A form about a budget, a role or an upstream that exists is told which by its address.
    in_address = {"kind", "name", "model", "unit", "role", "org", "team"} if query else set()
    assert {each.name for each in operation.fields} - in_address <= controls(page)


def test_every_form_but_the_short_one_and_signing_in_or_out_is_an_operations():
    posted = {line.split()[1] for line in DECLARED if line.startswith("POST")}
    declared = {operation.form for operation in WITH_FORMS}
    assert posted == declared | {"/ui/me", "/ui/signin", "/ui/signout"}


def test_a_key_gets_its_policy_and_guardrails_from_the_form(office, root):
    team = office.team()
    page = root.submit("/ui/keys/new", team=team, policy="roomy", guardrails="judge")
    (key,) = office.ok("GET /keys", team=team)["keys"]
    assert (key["policy"], key["guardrails"]) == ("roomy", ["judge"])
    assert "roomy" in page.text
    assert "judge" in page.text
    refused = root.post("/ui/keys/new", team=team, guardrails="judge, none")
    assert (refused.status, refused.field("guardrails")["aria-invalid"]) == (400, "true")


def test_a_member_is_neither_offered_nor_allowed_a_policy(office, person):
    team = office.team()
    member = person("member", team=team)
    offered = controls(member.get("/ui/keys/new"))
    assert offered & {"owner", "policy", "guardrails"} == {"guardrails"}
    assert member.post("/ui/keys/new", team=team, policy="roomy").status == 403
