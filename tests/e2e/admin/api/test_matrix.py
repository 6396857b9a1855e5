"""Every admin route, called by twelve principals."""

import sys

import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator, validate

from tests.e2e.admin.api.matrix import BROWSER_ROWS, ROWS, furnish, mistakes
from tests.e2e.admin.api.office import open_office, vault_blocks
from tests.e2e.tenancy.identity.campus import jwt_block
from tests.support import processes
from tests.support.oidc_scripted import ScriptedIssuer

PLANTED = """
from fairgate.cli import main
from fairgate.tenancy import access, rows
from fairgate.wire.admin.permissions import Permission
access.PERMISSIONS["member"].add(Permission.WRITE_KEYS)
rows.Where.within = lambda *_, **__: None
main()
"""


@pytest.fixture(scope="module")
def world(module_lab, vault):
    issuer = module_lab.own(ScriptedIssuer())
    settings = vault_blocks(module_lab, vault, "matrix") + jwt_block(issuer.url)
    world = furnish(open_office(module_lab, settings))
    world.office.issuer, world.secrets["jwt"] = issuer, issuer.token("member@people")
    return world


def declared_routes(document):
    paths = document["paths"]
    return {
        f"{method.upper()} {path.removeprefix('/admin')}"
        for path in paths
        for method in paths[path]
    }


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.route)
def test_each_principal_gets_what_the_row_says(world, row):
    assert len(world.secrets) == 12
    assert mistakes(world, row) == []


@pytest.mark.parametrize("route", BROWSER_ROWS)
def test_a_bearer_opens_no_route_of_a_browser(world, route):
    method, path = route.split()
    answers = {
        world.office.gateway.http.request(method, f"/admin{path}", headers=processes.bearer(secret))
        for secret in world.secrets.values()
    }
    assert {answer.status_code for answer in answers} == {BROWSER_ROWS[route]}


def test_every_route_has_a_row(world):
    assert declared_routes(world.office.openapi) == {row.route for row in ROWS}


def test_planted_mistakes_are_caught(lab, monkeypatch):
    monkeypatch.setattr(processes, "FAIRGATE", [sys.executable, "-c", PLANTED])
    world = furnish(open_office(lab))

    def mistakes_of(route):
        return mistakes(world, next(row for row in ROWS if row.route == route))

    assert mistakes_of("DELETE /keys/{key_id}") == ["member got 200"]
    assert f"other_org_admin sees {world.own}" in mistakes_of("GET /keys")


def test_the_document_is_valid_openapi_and_tells_of_limits(world):
    document = world.office.openapi
    validate(document, cls=OpenAPIV31SpecValidator)
    new_key = document["components"]["schemas"]["NewKey"]
    assert (new_key["required"], new_key["additionalProperties"]) == (["team"], False)
    assert new_key["properties"]["tags"]["maxItems"] == 8
    listing = document["paths"]["/admin/keys"]["get"]
    assert {parameter["name"] for parameter in listing["parameters"]} >= {"team", "after", "limit"}
    assert all(each["summary"] for path in document["paths"].values() for each in path.values())
