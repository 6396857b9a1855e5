"""One gateway on each kind of store, with all three blocks and a real provider."""

import contextlib

import pytest

from tests.e2e.conftest import Lab
from tests.e2e.identity.campus import Campus
from tests.support.oidc import OidcProvider


@pytest.fixture(scope="session")
def _provider(tmp_path_factory):
    provider = OidcProvider(tmp_path_factory.mktemp("provider") / "oidc.log")
    yield provider
    provider.stop()


@pytest.fixture
def provider(_provider):
    yield _provider
    _provider.set(refresh=True, idTokenSeconds=3600)


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def _campus(request, tmp_path_factory, _provider):
    with contextlib.ExitStack() as stack:
        lab, store = Lab(tmp_path_factory.mktemp("campus"), stack), ""
        if request.param == "postgres":
            store = lab.store(request.getfixturevalue("postgres"))
        yield Campus(lab, _provider, store)


@pytest.fixture
def campus(_campus):
    """Shared, so a test changes only the people that it has made."""
    yield _campus
    assert "Traceback" not in _campus.gateway.output(), _campus.gateway.output()
