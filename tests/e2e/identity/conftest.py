"""One gateway on each kind of store, with all three blocks and a real provider."""

import contextlib

import pytest

from tests.e2e.conftest import Lab
from tests.e2e.identity.campus import Campus
from tests.support.oidc import OidcProvider


@pytest.fixture(scope="session")
def _lab(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Lab(tmp_path_factory.mktemp("identity"), stack)


@pytest.fixture(scope="session")
def _provider(_lab):
    return _lab.own(OidcProvider(_lab.path("oidc.log")))


@pytest.fixture
def provider(_provider):
    yield _provider
    _provider.set(refresh=True, idTokenSeconds=3600)


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def _campus(request, _lab, _provider):
    store = _lab.store(request.getfixturevalue("postgres")) if request.param == "postgres" else ""
    return Campus(_lab, _provider, store)


@pytest.fixture
def campus(_campus):
    """Shared, so a test changes only the people that it has made."""
    yield _campus
    assert "Traceback" not in _campus.gateway.output(), _campus.gateway.output()
