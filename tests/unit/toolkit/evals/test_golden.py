import json

import pytest

from fairgate.toolkit.evals.documents import BadFile
from fairgate.toolkit.evals.golden import Case, load_cases

HELLO = [{"role": "user", "content": "Say é"}]
# All that LLMGate's format has, with the null that Go writes for an empty list.
LLMGATE = [
    {"name": "one", "messages": HELLO, "expect_contains": ["é", "x"]},
    {"name": "two", "messages": HELLO, "expect_contains": None},
]


def problems(tmp_path, content):
    path = tmp_path / "set.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(BadFile) as caught:
        load_cases(path)
    return [line.removeprefix(f"{path}: ") for line in caught.value.lines]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_llmgates_format_loads_however_it_is_saved(tmp_path, encoding):
    path = tmp_path / "set.json"
    path.write_text(json.dumps(LLMGATE, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    one, two = load_cases(path)
    assert one == Case("one", HELLO, expect_contains=["é", "x"])
    assert (one.expects_nothing, two.expects_nothing) == (False, True)


def test_every_problem_is_named_with_its_case_and_field(tmp_path):
    def case(name, **fields):
        return {"name": name, "messages": HELLO, **fields}

    found = problems(
        tmp_path,
        [
            case("a", expect_contain=["x"], expect_regex=["ok", "("]),
            case("a", expect_contains="x", request={"stream": True}),
            {"messages": [{"content": 1}], "expect_not_contains": ["x", ""]},
            "text",
            case("fine"),
            case("s", expect_json_schema={"required": 1, "pattern": "["}, description="\ud800"),
            case("t", expect_tool_calls=[{"name": "f", "arguments_schema": {"$ref": "#/no"}}]),
            case("u", expect_json_schema={"$schema": []}, expect_tool_calls=[{"nam": "f"}]),
        ],
    )
    assert "did you mean expect_contains?" in found[0]
    assert [": ".join(line.split(": ")[:2]) for line in found] == [
        "case 1 (a): expect_contain",
        "case 1 (a): expect_regex[1]",
        "case 2 (a): expect_contains",
        "case 2 (a): request.stream",
        "case 2 (a): name",
        "case 3: name",
        "case 3: expect_not_contains[1]",
        "case 3: messages[0].role",
        "case 3: messages[0].content",
        "case 4: expected an object",
        "case 6 (s): description",
        "case 6 (s): expect_json_schema",
        "case 6 (s): expect_json_schema",
        "case 7 (t): expect_tool_calls[0].arguments_schema",
        "case 7 (t): expect_tool_calls",
        "case 8 (u): expect_tool_calls[0]",
        "case 8 (u): expect_json_schema",
    ]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b" \n", "empty"),
        (b"[]", "1 to 10,000 cases"),
        (b'{"name": "a"}', "a list"),
        (b'[\n{"name": "a",}]', "line 2, column"),
        (b'["\xe9"]', "UTF-8"),
        (b"[{\0}]", "binary"),
        (b"[{},]", "trailing comma"),
        (b"// cases\n[]", "a comment"),
        (b"```json\n[]\n```", "a code fence"),
        (b"[NaN]", "NaN"),
        pytest.param(b"[" * 100_000, "too deeply", id="endless"),
        pytest.param(b'[{"request": %b}]' % (b"[" * 99 + b"]" * 99), "64 levels", id="deep"),
        (b'[{"expect_contains": ["a"], "expect_contains": []}]', "expect_contains: given twice"),
    ],
)
def test_a_file_that_is_no_golden_set_says_why(tmp_path, content, said):
    assert said in "\n".join(problems(tmp_path, content))


def test_the_fingerprint_of_kept_runs_stays_and_follows_the_meaning():
    case = Case("a", HELLO, expect_contains=["x"])
    assert case.fingerprint == "20978b7739821ad2"
    assert Case("b", HELLO, "a note", expect_contains=["x"]).fingerprint == case.fingerprint
    assert Case("a", HELLO, expect_contains=["y"]).fingerprint != case.fingerprint
