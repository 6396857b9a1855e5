from datetime import UTC, datetime
from decimal import Decimal

import pytest

from fairgate.records.budgets.book import Meter, period_around
from fairgate.records.budgets.definitions import Budget


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("now", "period", "start", "end"),
    [
        ("2026-12-31T23:59:59", "day", "2026-12-31", "2027-01-01"),
        ("2027-01-03T12:00:00", "week", "2026-12-28", "2027-01-04"),
        ("2027-01-04T00:00:00", "week", "2027-01-04", "2027-01-11"),
        ("2026-12-31T12:00:00", "month", "2026-12-01", "2027-01-01"),
        ("2028-02-29T12:00:00", "month", "2028-02-01", "2028-03-01"),
    ],
)
def test_periods_follow_the_utc_calendar(now, period, start, end):
    assert period_around(at(now), period) == (at(start), at(end))


def test_a_new_period_starts_from_nothing_while_an_increase_runs_its_own_course():
    ends = datetime(2027, 1, 2, 12, tzinfo=UTC)
    budget = Budget(
        kind="team",
        name="t",
        period="day",
        max_cost=Decimal("0.3"),
        soft_limit=Decimal("0.1"),
        increase=Decimal("0.2"),
        increase_expires_at=ends,
    )
    meter = Meter(budget, at("2027-01-01T10:00:00"))
    meter.spent = 10**11
    assert meter.owes_alert
    meter.alerted = True
    moments = ("2027-01-01T23:59:59", "2027-01-02T00:00:00", "2027-01-02T12:00:00")
    assert [str(meter.view(at(moment)).remaining) for moment in moments] == ["0.4", "0.5", "0.3"]
    meter.spent = 10**11
    assert meter.owes_alert
