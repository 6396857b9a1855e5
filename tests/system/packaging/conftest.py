from tests.e2e.conftest import lab  # noqa: F401
from tests.support.valkey import valkey  # noqa: F401
