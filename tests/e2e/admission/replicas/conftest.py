import contextlib

import pytest

from tests.e2e.admission.replicas.cluster import Cluster, assert_idle
from tests.support.valkey import valkey  # noqa: F401


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def _cluster(module_lab, postgres, valkey):  # noqa: F811
    return Cluster(module_lab, postgres, [valkey.block("2s")] * 3)


@pytest.fixture
def cluster(_cluster):
    """Whatever a test does to it, it must end whole and with nothing held."""
    _cluster.upstream.reset()
    yield _cluster
    assert_idle(_cluster.replicas)
