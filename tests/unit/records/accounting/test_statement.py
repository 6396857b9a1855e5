from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairgate.records.accounting.statement import (
    OrgLine,
    Statement,
    in_proportion,
    parse_statement,
    render_statement,
)
from fairgate.wire.errors import ApiError


def parse(**given):
    usual = {"month": "2026-12", "allocated": "1", "pool": None, "format": None}
    return parse_statement(**usual | given)


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("5952", "5952"),
        ("   5952 \n", "5952"),
        ("|5952|", "5952"),
        ("5952(80.00%)", "5952"),
        ("5952h", "5952"),
        ("5952.5 GPU-hours", "5952.5"),
        ("5,952.0", "5952"),
        ("1,234,567", "1234567"),
        ("0.000000000001", "1e-12"),
    ],
)
def test_hours_are_read_as_they_are_pasted(text, hours):
    assert parse(allocated=text).allocated == Decimal(hours) * 10**12


@pytest.mark.parametrize(
    "text",
    [
        *[None, "", "0", "-1", "1e3", "nan", "\u0665", "9" * 5000, "0." + "1" * 13],
        *["5,952", "59,5", "5.952,5", "1.234.567", "744 120", "744|120", "80%", "357120m", "12:30"],
    ],
)
def test_doubtful_hours_are_refused(text):
    with pytest.raises(ApiError, match="allocated") as caught:
        parse(allocated=text)
    assert (caught.value.status, caught.value.param) == (400, "allocated")


@pytest.mark.parametrize(
    ("param", "text"),
    [
        *(("month", text) for text in ["2026-13", "2026-9", "2026-09-01", "0000-01", "9999-12"]),
        ("pool", "a\0"),
        ("format", "xlsx"),
    ],
)
def test_a_bad_value_names_its_field(param, text):
    with pytest.raises(ApiError, match=param) as caught:
        parse(**{param: text})
    assert (caught.value.status, caught.value.param) == (400, param)


def test_the_month_is_the_given_one_or_the_last():
    assert parse().end == datetime(2027, 1, 1, tzinfo=UTC)
    before, query, after = datetime.now(UTC), parse(month=None), datetime.now(UTC)
    assert query.end in [datetime(now.year, now.month, 1, tzinfo=UTC) for now in (before, after)]


@given(st.integers(0, 10**24), st.lists(st.integers(0, 10**24), min_size=1).filter(any))
def test_parts_add_up_and_stay_within_one_of_their_quota(total, weights):
    parts = in_proportion(total, weights)
    assert sum(parts) == total
    for part, weight in zip(parts, weights, strict=True):
        assert abs(part * sum(weights) - total * weight) < sum(weights)


@pytest.mark.parametrize("allocated", ["1", "1.00001"])
def test_the_rounded_table_adds_up_too(allocated):
    query, sixth = parse(allocated=allocated, format="table"), 10**12 // 6
    rows = [OrgLine(org, Decimal("0.3"), 0, sixth, sixth, 2 * sixth) for org in "abc"]
    table = render_statement(Statement(query, rows, query.allocated - 6 * sixth, 6, []))
    *parts, total = (Decimal(line.split()[-1]) for line in table.decode().splitlines()[3:])
    assert len(parts) == 4
    assert sum(parts) == total == Decimal(allocated)
