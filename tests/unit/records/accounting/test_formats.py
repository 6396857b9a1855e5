import csv
import io
import json
from urllib.parse import unquote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fairgate.records.accounting.reports import CONTENT_TYPES, Report, parse_query, render
from fairgate.records.accounting.reports.query import FORMATS
from fairgate.records.accounting.reports.totals import Line

QUERY = parse_query(start="2026-10-01", end="2026-11-01", group_by="model", format=None)
HEADER = "model,requests,prompt_tokens,completion_tokens,cached_tokens,gpu_hours,usd,estimated\n"


def rendered(form, name="small", gpu_hours=1, usd=100 * 10**12):
    return render(Report(QUERY, [Line((name,), 4, 30, 20, 10, gpu_hours, usd, 1)]), form).decode()


def test_every_format_has_the_same_columns_and_plain_numbers():
    table = HEADER + "small,4,30,20,10,0.000000000001,100,1\n"
    assert rendered("csv") == table
    assert rendered("parsable2") == table.replace(",", "|")
    assert json.loads(rendered("json"), parse_float=str, parse_int=str) == {
        "rows": list(csv.DictReader(io.StringIO(table))),
        "from": "2026-10-01T00:00:00Z",
        "to": "2026-11-01T00:00:00Z",
    }
    assert tuple(CONTENT_TYPES) == FORMATS


def test_money_keeps_every_digit():
    text = rendered("json", gpu_hours=0, usd=123456789012_123456789012)
    assert '"gpu_hours":0,"usd":123456789012.123456789012,' in text


def test_an_empty_report_keeps_its_header():
    assert render(Report(QUERY, []), "csv").decode() == HEADER


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", "  =1", "\n=1", "\xa0-1", "\uff1d1"]
)
def test_a_name_never_becomes_a_formula(name):
    assert list(csv.reader(io.StringIO(rendered("csv", name), newline="")))[1][0] == "'" + name
    assert rendered("parsable2", name).split("\n")[1].startswith("'")
    assert json.loads(rendered("json", name))["rows"][0]["model"] == name


@given(st.text(st.sampled_from('a,;|"%7C\r\n\t \x85\u2028é=')))
@example('"a')
def test_no_name_shifts_a_column(name):
    _, by_comma = csv.reader(io.StringIO(rendered("csv", name), newline=""))
    _, by_pipe = (line.split("|") for line in rendered("parsable2", name).splitlines())
    assert len(by_comma) == len(by_pipe) == 8
    assert by_comma[0] == unquote(by_pipe[0])
    assert by_comma[0].removeprefix("'") == name
