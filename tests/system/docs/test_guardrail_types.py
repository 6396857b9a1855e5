"""The table of types in docs/guardrails.md is generated."""

from tests.system.docs.guardrail_types import PAGE, with_current_types


def test_the_table_of_guardrail_types_is_current():
    page = PAGE.read_text("utf-8")
    assert page == with_current_types(page), "run python -m tests.system.docs.guardrail_types"


def test_a_stale_row_of_the_guardrail_types_is_rewritten():
    page = with_current_types(PAGE.read_text("utf-8"))
    stale = page.replace("| `pii` | Masker |", "| `pii` | Classifier |")
    assert stale != page
    assert with_current_types(stale) == page
