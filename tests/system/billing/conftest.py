from tests.e2e.conftest import lab, module_lab  # noqa: F401
