from tests.e2e.conftest import lab  # noqa: F401
