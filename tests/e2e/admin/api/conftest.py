import contextlib

import pytest

from tests.e2e.admin.api.office import open_office, postgres_block, withheld_models
from tests.e2e.conftest import Lab


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def _office(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        lab, store = Lab(tmp_path_factory.mktemp("office"), stack), ""
        if request.param == "postgres":
            store = postgres_block(lab, request.getfixturevalue("postgres"))
        yield open_office(lab, store + withheld_models(lab))


@pytest.fixture
def office(_office):
    """Shared, so a test disables or restricts only what it has made."""
    yield _office
    assert "Traceback" not in _office.gateway.output()
