import contextlib

import pytest

from tests.e2e.admission.replicas.conftest import (
    _cluster,  # noqa: F401
    cluster,  # noqa: F401
    stack,  # noqa: F401
)
from tests.e2e.conftest import Lab, lab, module_lab  # noqa: F401
from tests.support.valkey import ValkeyServer, find_valkey
from tests.system.chaos.stage import Main, Stage


def pytest_addoption(parser):
    parser.addoption("--minutes", type=float, default=10, help="the length of the soak")


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(600))  # a test's own marker comes first


@pytest.fixture(scope="session")
def valkey():
    with ValkeyServer(find_valkey()) as server:
        yield server


@pytest.fixture
def stage(lab, postgres, valkey):  # noqa: F811
    """Builds a `Stage` for one test."""
    return lambda *args, **options: Stage(lab, postgres, valkey, *args, **options)


@pytest.fixture(scope="session")
def _main(tmp_path_factory, postgres, valkey):
    with contextlib.ExitStack() as owned:
        yield Main(Lab(tmp_path_factory.mktemp("main"), owned), postgres, valkey)


@pytest.fixture
def site(_main):
    """The three replicas that most tests share, with new keys."""
    _main.begin()
    return _main
