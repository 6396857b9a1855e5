import asyncio
import select
import socket

import pytest

from fairgate.toolkit.evals import limited, scoring
from fairgate.toolkit.evals.golden import Case, ExpectedCall
from fairgate.toolkit.evals.limited import Uncheckable
from fairgate.toolkit.evals.runner import Runner
from fairgate.toolkit.evals.schemas import schema_problems
from fairgate.toolkit.evals.scoring import Answer, Call

NUMBER = {"properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}


def failures(text="", calls=(), **expectations):
    return asyncio.run(scoring.failures(Case("c", [], **expectations), Answer(text, calls)))


def test_substrings_ignore_case_and_composition_and_each_miss_is_named():
    assert failures("CAFE\u0301 in Paris", expect_contains=["café", "paris"]) == []
    assert failures("a", expect_contains=["b", "c"], expect_not_contains=["A", "z"]) == [
        "lacks 'b'",
        "lacks 'c'",
        "contains 'A'",
    ]


def test_a_regex_is_searched_for_and_heeds_case():
    assert failures("say Yes", expect_regex=["Y.s", "yes"]) == ["does not match /yes/"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"n": "1"}', "$.n: '1' is not of type 'integer'"),
        ('```json\n{"n": 1}\n```', "code fence"),
        ('{"x": NaN}', "not JSON"),
        ("", "not JSON"),
        pytest.param("[" * 100 + "]" * 100, "nested", id="deep"),
    ],
)
def test_json_must_be_bare_and_fit_the_schema(text, said):
    assert failures(' {"n": 1}\n', expect_json_schema=NUMBER) == []
    (found,) = failures(text, expect_json_schema=NUMBER)
    assert said in found


def test_tool_calls_match_one_to_one_in_any_order():
    loose, strict = ExpectedCall("f"), ExpectedCall("f", {"n": 1}, NUMBER)
    one, other = Call("f", '{"n": 1, "more": 2}'), Call("f", '{"n": true}')

    def found(calls, *expected):
        return failures(calls=calls, expect_tool_calls=list(expected))

    assert found([one, other], loose, strict) == []
    assert found([other], strict) == ["calls f with input that lacks n = 1"]
    assert found([one], loose, strict) == ["does not call f often enough"]
    assert found([Call("g", "")], loose) == ["does not call f", "makes an unexpected call to g"]
    assert found([one]) == ["makes an unexpected call to f"]
    assert "not JSON" in found([Call("f", '{"n"')], loose)[0]
    assert "schema" in found([other], ExpectedCall("f", {}, NUMBER))[0]


DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}}


@pytest.mark.parametrize(
    "expectation",
    [
        {"expect_regex": ["(a+)+$"]},
        {"expect_regex": ["a*b"]},
        {"expect_json_schema": {"pattern": "(a+)+$"}},
        {"expect_json_schema": {"$ref": "#/$defs/0", "$defs": DOUBLING}},
        {"expect_json_schema": {"$ref": "#"}},
        {"expect_json_schema": {"not": {"type": "integer"}, "$ref": "#"}},
    ],
)
def test_a_check_that_runs_away_is_ended(expectation, monkeypatch):
    monkeypatch.setattr(limited, "CHECK_SECONDS", 0.05)
    with pytest.raises(Uncheckable, match=next(iter(expectation))):
        failures(f'"{"a" * 1_000_000}!"', **expectation)


def test_a_slow_check_does_not_hold_up_answers_that_are_being_timed(monkeypatch):
    monkeypatch.setattr(limited, "CHECK_SECONDS", 0.2)
    runner = Runner([Case("slow", [], expect_regex=["(a+)+$"]), Case("other", [])], ["m"], 1)
    slow, checked_by_then = runner.runs[0].cases[0], []

    class Client:
        async def ask(self, case, model):
            checked_by_then.append(len(slow.attempts))
            return Answer("a" * 100 + "!"), 0.0

    assert "took over" in asyncio.run(runner.run(Client(), 2, lambda: None))
    assert checked_by_then == [0, 0]


def test_no_reference_is_fetched(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for url in (f"http://127.0.0.1:{server.getsockname()[1]}/s", f"file://{tmp_path}/any.json"):
            schema = {"items": {"$ref": url}}
            assert "nothing is fetched" in schema_problems(schema)[0]
            assert "not a known draft" in schema_problems({"$schema": url})[0]
            with pytest.raises(Uncheckable):
                failures("[1]", expect_json_schema=schema)
        assert select.select([server], [], [], 0)[0] == []
