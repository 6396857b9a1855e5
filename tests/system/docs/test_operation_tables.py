"""The manual's generated tables must say what the operations declare."""

import pytest

from tests.system.docs import operation_tables


@pytest.mark.parametrize("page", operation_tables.PAGES)
def test_the_generated_tables_of_operations_are_current(page):
    text = (operation_tables.DOCS / page).read_text("utf-8")
    assert "<!-- generated: " in text
    advice = "Run: python -m tests.system.docs.operation_tables"
    assert text == operation_tables.updated(page), advice
