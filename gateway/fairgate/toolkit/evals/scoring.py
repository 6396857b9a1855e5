"""Why an answer does not meet a case's expectations.

Running a check that may never end.

It runs in a fork that the kernel ends. A signal handler would not do: `re` can scan a long answer
for half a minute between two looks at it, and a circular schema makes jsonschema's Rust panic.
The event loop goes on meanwhile, or the check would count toward other answers' latency.
"""

import asyncio
import json
import os
import re
import signal
import socket
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from fairgate.toolkit.evals.documents import Schema, deeper_than, parse_json, violation
from fairgate.toolkit.evals.golden import MAX_DEPTH, Case, ExpectedCall

CHECK_SECONDS = 1.0

Checking = Callable[[], Iterable[str]]


class Uncheckable(Exception):
    """The fault is the expectation's, so the answer has neither passed nor failed."""


async def bounded(field: str, check: Checking) -> list[str]:
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            if (child := os.fork()) == 0:
                _report(check, theirs.fileno())
        try:
            sent = await _read_all(ours)
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])  # noqa: ASYNC222 (it has ended)
    if status == -signal.SIGPROF:
        raise Uncheckable(f"{field} took over {CHECK_SECONDS:g} s on this answer; simplify it")
    found: list[str] | str = "its process died" if status else json.loads(sent)
    if isinstance(found, str):
        raise Uncheckable(f"{field} cannot be applied to this answer: {found}")
    return found


async def _read_all(source: socket.socket) -> bytes:
    source.setblocking(False)
    sent = b""
    while piece := await asyncio.get_running_loop().sock_recv(source, 65_536):
        sent += piece
    return sent


def _report(check: Checking, pipe: int) -> NoReturn:
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, CHECK_SECONDS)  # CPU time, so load cannot trip it
        found: list[str] | str
        try:
            found = list(check())
        except BaseException as error:  # a panic is no Exception
            circular = "RecursionError" in repr(error)
            found = "it refers to itself without end" if circular else repr(error)
        # Left open, so that its end tells the parent that there is nothing left to wait for.
        with os.fdopen(pipe, "w", closefd=False) as file:
            json.dump(found, file)
        os._exit(0)
    finally:
        os._exit(1)


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"


@dataclass(frozen=True)
class Answer:
    text: str
    calls: Sequence[Call] = ()
    finish_reason: str = ""
    model: str = ""


async def failures(case: Case, answer: Answer) -> list[str]:
    """Raises Uncheckable."""
    text = _folded(answer.text)
    found = [f"lacks {each!r}" for each in case.expect_contains if _folded(each) not in text]
    found += [f"contains {each!r}" for each in case.expect_not_contains if _folded(each) in text]
    for index, pattern in enumerate(case.expect_regex):
        found += await bounded(f"expect_regex[{index}]", partial(_mismatch, pattern, answer.text))
    if (schema := case.expect_json_schema) is not None:
        found += await bounded(
            "expect_json_schema", lambda: filter(None, [_json_problem(answer.text, schema, {})])
        )
    if (expected := case.expect_tool_calls) is not None:
        found += await bounded("expect_tool_calls", lambda: _call_problems(expected, answer.calls))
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
        return f"is not JSON: {'it has a code fence' if text.lstrip()[:3] == '```' else error}"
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
    """Each expected call needs a call of its own, in any order, and none may be left over."""
    misfits = [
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
        for number, problem in misfits[index].items():
            if problem is None and number not in tried:
                tried.add(number)
                if number not in taken or assign(taken[number], tried):
                    taken[number] = index
                    return True
        return False

    for index in [index for index in range(len(expected)) if not assign(index, set())]:
        name = expected[index].name
        near = next((number for number in misfits[index] if number not in taken), None)
        if near is None:
            yield f"does not call {name}{' often enough' if misfits[index] else ''}"
        else:
            taken[near] = index
            yield f"calls {name} with input that {misfits[index][near]}"
    for number, call in enumerate(calls):
        if number not in taken:
            yield f"makes an unexpected call to {call.name}"
