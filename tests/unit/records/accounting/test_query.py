from datetime import UTC, datetime

import pytest

from fairgate.records.accounting.reports import parse_query
from fairgate.wire.errors import ApiError


def parse(**given):
    return parse_query(**dict.fromkeys(["start", "end", "group_by", "format"]) | given)


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def test_the_default_is_this_month_by_org_and_team():
    before = datetime.now(UTC)
    query = parse(start="", group_by="")
    assert query.start <= datetime.now(UTC)
    assert before < query.end
    assert (query.start.day, query.end.day, query.end.month) == (1, 1, query.start.month % 12 + 1)
    assert (query.group_by, query.format) == (("org", "team"), "json")
    assert parse(default_format="csv").format == "csv"


def test_a_start_alone_runs_through_this_month_or_its_own():
    assert parse(start="2020-02-03").end > datetime.now(UTC)
    assert parse(start="2999-12-31").end == utc(3000, 1, 1)


@pytest.mark.parametrize(("end", "month"), [("2026-03-01", 2), ("2026-03-02", 3)])
def test_an_end_alone_covers_the_month_that_it_closes(end, month):
    assert parse(end=end).start == utc(2026, month, 1)


@pytest.mark.parametrize(
    "text",
    [
        "2026-10-01T06:00:00Z",
        "2026-10-01t06:00:00.000000000z",
        "2026-10-01T08:00:00+02:00",
        "2026-10-01T08:00:00 02:00",
        "2026-09-30 23:00:00-07:00",
    ],
)
def test_times_become_utc(text):
    assert parse(start=text).start.isoformat() == "2026-10-01T06:00:00+00:00"


def test_groups_keep_their_order_and_appear_once():
    assert parse(group_by="model, key,model").group_by == ("model", "key")


@pytest.mark.parametrize(
    ("given", "param"),
    [
        ({"start": "yesterday"}, "from"),
        ({"start": "2026-02-30"}, "from"),
        ({"start": "2026-10-01T08:00:00"}, "from"),
        ({"start": "0001-01-01T00:00:00+05:00"}, "from"),
        ({"start": "9999-12-31"}, "from"),
        ({"end": "0001-01-01"}, "to"),
        ({"end": "2026-10-01\0\udcff"}, "to"),
        ({"start": "2026-10-01", "end": "2026-10-01"}, "to"),
        ({"group_by": "org,"}, "group_by"),
        ({"group_by": "cost"}, "group_by"),
        ({"format": "xlsx"}, "format"),
    ],
)
def test_a_bad_value_names_its_parameter(given, param):
    with pytest.raises(ApiError) as caught:
        parse(**given)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert param.encode() in caught.value.body("req")
