"""Real servers, and a store of each kind."""

import pytest
from hypothesis import HealthCheck, settings

from fairgate.infra.config import schema
from fairgate.infra.store import open_database
from tests.support.minio import Minio, find_minio
from tests.support.postgres import Postgres, find_postgres
from tests.support.vault import Vault, find_vault

collect_ignore = ["system/chaos"]  # unless it is named, as `just chaos` does

# Seeded and untimed, so that a property fails for its code and not for luck or a busy machine.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def postgres():
    """A test that stops this server starts it again before it ends."""
    with Postgres(find_postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def vault():
    """Shared by all tests, so each keeps to paths of its own."""
    with Vault(find_vault()) as server:
        yield server


@pytest.fixture(scope="session")
def _minio():
    with Minio(find_minio()) as server:
        yield server


@pytest.fixture
def minio(_minio):
    """Shared by all tests, so each makes its own buckets. A test may leave it stopped."""
    yield _minio
    _minio.start()


@pytest.fixture(params=["sqlite", "postgres"])
def store_settings(request, tmp_path):
    """The `store` block of an empty database. Its `state_dir` is `tmp_path / "state"`."""
    if request.param != "postgres":
        return schema.Store(kind=request.param)
    dsn_file = tmp_path / "dsn"
    dsn_file.write_text(request.getfixturevalue("postgres").new_database())
    return schema.Store(kind="postgres", dsn_file=schema.SecretRef("file", str(dsn_file)))


@pytest.fixture
async def db(store_settings, tmp_path):
    database = await open_database(store_settings, tmp_path / "state")
    yield database
    await database.close()
