"""Gateways with all three blocks and a real provider, each started once."""

import contextlib

import pytest

from tests.e2e.conftest import Lab
from tests.e2e.tenancy.identity.campus import Campus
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


@pytest.fixture(scope="session")
def _campuses(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Lab(tmp_path_factory.mktemp("campus"), stack), {}


@pytest.fixture
def campus(request, _campuses, _provider):
    """Shared, so a test changes only the people that it has made. On SQLite, or `on_each_store`."""
    (lab, started), kind = _campuses, getattr(request, "param", "sqlite")
    if kind not in started:
        store = lab.store(request.getfixturevalue("postgres")) if kind == "postgres" else ""
        started[kind] = Campus(lab, _provider, store)
    yield started[kind]
    output = started[kind].gateway.output()
    assert "Traceback" not in output, output
