import pytest

from tests.chaos.stage import Stage
from tests.e2e.conftest import lab, module_lab  # noqa: F401
from tests.e2e.replicas.conftest import _cluster, cluster, stack  # noqa: F401
from tests.support.valkey import valkey  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--minutes", type=float, default=10, help="the length of the soak")


@pytest.fixture
def stage(lab, postgres, valkey):  # noqa: F811
    """Builds a `Stage` of replicas."""
    return lambda *args, **options: Stage(lab, postgres, valkey, *args, **options)
