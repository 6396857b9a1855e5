"""The outage benchmark, shortened: it waits for counts of answers where that one waits seconds."""

import time

import pytest

from tests.support.site import Site, more_answers
from tests.support.waiting import until

# Short, so that keys and budgets go stale within the outage as they would in a long one.
STALE_SECONDS = 0.1


@pytest.fixture(scope="module")
def site(module_lab, postgres):
    store, settings = (
        f'{name} = "{STALE_SECONDS}s"' for name in ("budget_refresh", "key_cache_ttl")
    )
    return Site(module_lab, postgres, f"fail_closed = false\n{store}", settings)


def test_an_outage_under_load_refuses_and_loses_nothing(site):
    with site.under_load() as outcome:
        more_answers(outcome)
        with site.store_down():
            time.sleep(5 * STALE_SECONDS)
            more_answers(outcome)
        more_answers(outcome)
    assert outcome.faults() == []
    assert outcome.reported == outcome.served
    assert outcome.reported.requests == len(outcome.answers) >= 150


def test_a_kill_during_an_outage_loses_nothing_that_was_journalled(site):
    journal = site.gateway.config.parent / ".fairgate" / "journal"

    def journalled(answer):
        return any(answer.id.encode() in path.read_bytes() for path in journal.glob("*.jsonl"))

    with site.under_load() as outcome:
        more_answers(outcome)
        with site.store_down():
            more_answers(outcome)
            safe = list(outcome.answers)
            more_answers(outcome)
            # The journal is written in order, and this request began after all of those had ended.
            later = outcome.answers[-1]
            until(lambda: journalled(later), "the journal")
            site.kill(outcome)
    assert outcome.faults() == []
    assert outcome.cut_off
    assert not set(safe) & set(outcome.lost)
