from types import SimpleNamespace

import pytest

from tests.e2e.admin.api.office import GUARDRAIL, open_office, withheld_models
from tests.e2e.admin.console.visitor import Visitor
from tests.e2e.tenancy.identity.campus import jwt_block
from tests.support.oidc_scripted import ScriptedIssuer


@pytest.fixture(scope="module")
def _campus(module_lab):
    issuer = module_lab.own(ScriptedIssuer())
    office = open_office(
        module_lab, jwt_block(issuer.url) + withheld_models(module_lab) + GUARDRAIL
    )
    office.issuer = issuer
    return SimpleNamespace(office=office, root=Visitor(office.gateway))


@pytest.fixture(scope="module")
def office(_campus):
    return _campus.office


@pytest.fixture
def root(_campus):
    """Signed in with the master key."""
    yield _campus.root
    assert "Traceback" not in _campus.office.gateway.output()


@pytest.fixture(scope="module")
def person(office):
    def sign_in(role=None, **scope):
        user = office.user(role, **scope)
        visitor = Visitor(office.gateway, user["token"])
        visitor.user = user
        return visitor

    return sign_in
