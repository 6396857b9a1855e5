"""Finds the ways in which an answer fails a case's expectations."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from fairgate.toolkit.evals.documents import deeper_than, parse_json
from fairgate.toolkit.evals.golden import MAX_DEPTH, Case, ExpectedCall
from fairgate.toolkit.evals.limited import run_limited
from fairgate.toolkit.evals.schemas import Schema, violation


@dataclass(frozen=True)
class Call:
    """A tool call in an answer, with its arguments as JSON text."""

    name: str
    arguments: str

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


@dataclass(frozen=True)
class Answer:
    """What a model answered. `model` is the one that really served it."""

    text: str
    calls: Sequence[Call] = ()
    finish_reason: str = ""
    model: str = ""


async def failures(case: Case, answer: Answer) -> list[str]:
    """The reasons why the answer fails the case. Empty if it passes. Raises Uncheckable."""
    text = _folded(answer.text)
    found = [f"lacks {each!r}" for each in case.expect_contains if _folded(each) not in text]
    found += [f"contains {each!r}" for each in case.expect_not_contains if _folded(each) in text]
    for index, pattern in enumerate(case.expect_regex):
        found += await run_limited(
            f"expect_regex[{index}]", partial(_mismatch, pattern, answer.text)
        )
    if (schema := case.expect_json_schema) is not None:
        found += await run_limited(
            "expect_json_schema", lambda: filter(None, [_json_problem(answer.text, schema, {})])
        )
    if (expected := case.expect_tool_calls) is not None:
        found += await run_limited(
            "expect_tool_calls", lambda: _call_problems(expected, answer.calls)
        )
    if found and answer.finish_reason == "length":
        found.append("was cut off at the token limit")
    return found


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


def _mismatch(pattern: str, text: str) -> list[str]:
    return [] if re.search(pattern, text) else [f"does not match /{pattern}/"]


def _json_problem(text: str, schema: Schema | None, members: dict[str, object]) -> str | None:
    try:
        value = parse_json(text)
    except ValueError as error:
        return f"is not JSON: {error}"
    if deeper_than(value, MAX_DEPTH):
        return f"is nested more than {MAX_DEPTH} levels deep"
    for key, expected in members.items():
        # By the schema's rules, where true is not 1 as it is in Python.
        rule = {"type": "object", "required": [key], "properties": {key: {"const": expected}}}
        if violation(rule, value):
            return f"lacks {key} = {json.dumps(expected, ensure_ascii=False)}"
    problem = None if schema is None else violation(schema, value)
    return problem and f"breaks the schema at {problem}"


def _call_problems(expected: Sequence[ExpectedCall], calls: Sequence[Call]) -> Iterator[str]:
    """Matches expected calls to real ones, in any order, and yields what is left of either."""
    mismatches = [
        {
            number: _json_problem(call.arguments or "{}", each.arguments_schema, each.arguments)
            for number, call in enumerate(calls)
            if call.name == each.name
        }
        for each in expected
    ]
    taken: dict[int, int] = {}

    def assign(index: int, tried: set[int]) -> bool:
        # A loose expectation gives way if it holds the only call that fits a strict one.
        for number, problem in mismatches[index].items():
            if problem is None and number not in tried:
                tried.add(number)
                if number not in taken or assign(taken[number], tried):
                    taken[number] = index
                    return True
        return False

    for index in [index for index in range(len(expected)) if not assign(index, set())]:
        name = expected[index].name
        near = next((number for number in mismatches[index] if number not in taken), None)
        if near is None:
            yield f"does not call {name}{' often enough' if mismatches[index] else ''}"
        else:
            taken[near] = index
            yield f"calls {name} with input that {mismatches[index][near]}"
    for number, call in enumerate(calls):
        if number not in taken:
            yield f"makes an unexpected call to {call.name}"
