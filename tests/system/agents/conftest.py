import contextlib

import pytest

from tests.e2e.conftest import lab, module_lab
from tests.system.agents.site import Site

__all__ = ["lab", "module_lab"]


@pytest.fixture(scope="module")
def _site(module_lab):
    with contextlib.ExitStack() as stack:
        yield Site(module_lab, stack)


@pytest.fixture
def site(_site):
    yield _site
    _site.gateway.assert_nothing_held()
