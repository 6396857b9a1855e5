import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.load import MAX_FILE_BYTES, load_config

EXAMPLE = (Path(__file__).parents[4] / "examples" / "gateway.hcl").read_text(encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["\ufeff", ""])
def test_the_way_a_file_was_saved_does_not_matter(folder, encoding, line_end, mark):
    text = f"{EXAMPLE}# café"
    saved = (mark + text.replace("\n", line_end)).encode(encoding)
    options = {"bare": True, "check_secrets": False}
    assert folder.config(saved, **options) == folder.config(text, **options)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("\r\n# café".encode("cp1252"), "2:6: these bytes are not UTF-8 text"),
        (b"\xef\xbb\xbf# \xff", "1:3: these bytes are not UTF-8 text"),
        ("a = 1".encode("utf-16")[:-1], "1:5: these bytes are not UTF-16 text"),
        (b"a = 1\0", "1:6: NUL byte: the file is not text"),
    ],
)
def test_undecodable_bytes(folder, data, expected):
    assert folder.error(data, bare=True).startswith(expected)


def test_an_oversize_file(folder):
    assert folder.error("#" * MAX_FILE_BYTES).endswith("larger than 1024 KiB")


@pytest.mark.parametrize(("name", "cause"), [("nope.hcl", "no such file"), ("", "is a directory")])
def test_an_unreadable_file(tmp_path, name, cause):
    with pytest.raises(ConfigError) as caught:
        load_config(tmp_path / name)
    [only] = caught.value.diagnostics
    assert str(only).startswith(f"{tmp_path / name}:1:1: cannot read the configuration: {cause}")


def test_all_kinds_of_error_come_in_one_run_in_order(folder):
    lines = [
        'metrics_token_file = "missing.key"',
        "org a { share = 2 }",
        "retrys = 1",
        "listen = env.LISTEN",
        r'state_dir = "C:\Users"',
        'model "m" {}',
        'key_cache_ttl = "soon"',
    ]
    errors = folder.errors("\r\n".join(lines))
    assert [int(error.split(":")[0]) for error in errors] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    "text",
    [
        'metrics_token_file = "sk-hunter2"',
        'metrics_token_file = "abc/hunter2+x=="',
        'metrics_token_file = "env:hf_hunter2"',
        "metrics_token_file = sk-hunter2",
        "metrics_token_file = 1hunter2",
        'store { dsn_file = "postgres://me:hunter2@db.example" }',
        'store { dsn_file = "password=hunter2 host=db.example" }',
        'store { kind = "postgres://me:hunter2@db" }',
        'listen = "me:hunter2@host:80"',
        'model m { upstream u { base_url = "http://me:hunter2@host" } }',
        'model m { upstream u { base_url = "http://me:hunter2/x@host" } }',
        'model m { upstream u { base_url = "http://host?key=hunter2" } }',
        "model m { upstream u { base_url = http://me:hunter2@host } }",
        'model m {\nupstream "http://me:hunter2@h" {}\nupstream "http://me:hunter2@h" {}\n}',
    ],
)
def test_a_misplaced_secret_is_not_repeated(folder, text):
    assert "hunter2" not in "".join(folder.errors(text))


PIECES = [
    *'"{}[]()=,.:?!-+*/%$~#\\\n\r\t\0 é“\u2028',
    *["${", "%{", "$${", "<<E\n", "<<-E\n", "\nE\n", "/*", "*/", "\\u", "null", "true", "1e99"],
    *["for", "if", "org", "team", "tls {}", "name", '""', "[]", "{}", ".*", "...", "=>", "::"],
]
WORDS = re.findall(r"\w+|\s+|.", re.sub(r"#.*\n", "\n", EXAMPLE))
EDITS = st.tuples(
    st.integers(0, len(WORDS)),
    st.integers(0, 3),
    st.lists(st.sampled_from(PIECES) | st.sampled_from(WORDS), max_size=3),
)
EXPRESSIONS = st.recursive(
    st.sampled_from(["0", "-1.5", "1e63", "null", "true", '"1s"', '""', "x", "[]", "{}"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                *(f"({{}} {symbol} {{}})" for symbol in ["+", "*", "/", "%", "<", "==", "&&"]),
                *["-({})", "!({})", "[{}, {}]", "{{({}) = {}}}", "{}[{}]", "({}).a", "f({})"],
                *["({0} ? {1} : {0})", '"${{{}}}"', '"a${{~ {}}}"', "(<<-E\n ${{{}}}\nE\n)"],
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=6,
)
# Each example rewrites the one file, so sharing the fixture is safe.
fuzz = settings(
    derandomize=True,
    deadline=None,
    max_examples=200,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def assert_loads_or_is_diagnosed(folder, text):
    try:
        diagnostics = folder.load(text, bare=True, check_secrets=False).warnings
    except ConfigError as error:
        diagnostics = error.diagnostics
    data = text.encode()  # read as UTF-16 or UTF-32 if a NUL is among the first two bytes
    lines = re.split(r"\r\n|\r|\n", data.decode(json.detect_encoding(data), "replace"))
    for each in diagnostics:
        assert len(str(each).splitlines()) == 1
        assert 1 <= each.column <= len(lines[each.line - 1]) + 1


@fuzz
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_a_mutated_file_never_crashes_the_loader(folder, edits):
    words = list(WORDS)
    for at, removed, inserted in edits:
        words[at : at + removed] = inserted
    assert_loads_or_is_diagnosed(folder, "".join(words))


@fuzz
@given(EXPRESSIONS)
def test_no_value_crashes_any_type_of_setting(folder, value):
    top = ["listen", "state_dir", "master_key_file", "cache_isolation", "retries", "key_cache_ttl"]
    text = "".join(f"{key} = {value}\n" for key in top)
    text += f"org o {{ share = {value} }}\nmodel m {{ media_hosts = {value} }}"
    assert_loads_or_is_diagnosed(folder, text)
