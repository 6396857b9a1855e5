"""The `Provider` records are the only description of the kinds of upstream."""

import ast
from pathlib import Path
from typing import get_args

import pytest

import fairgate
from fairgate.infra.config import schema
from fairgate.proxy.upstreams.upstream import Server, Upstream
from fairgate.wire import endpoints, translate
from fairgate.wire.errors import ApiError
from fairgate.wire.providers import PROVIDERS, Kind, OnSiteKind

SOURCE = Path(fairgate.__file__).parent
PAGE = Path(__file__).parents[3] / "docs/providers.md"
RECORDS = "wire/providers.py"
# Its table is keyed by LiteLLM's names for providers, some of which are also names of kinds.
FOREIGN_NAMES = "toolkit/importing/providers.py"


def is_kind(node):
    return isinstance(node, ast.Constant) and node.value in PROVIDERS


def branches_on_kind(node, *, tables=True):
    match node:
        case ast.Compare() | ast.MatchValue():
            return any(map(is_kind, ast.walk(node)))
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            return bool(items) and all(map(is_kind, items))
        case ast.Dict(keys=keys):
            return tables and any(map(is_kind, keys))
    return False


def test_no_source_outside_the_records_branches_on_a_kind():
    found = [
        f"{name}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if (name := path.relative_to(SOURCE).as_posix()) != RECORDS
        for node in ast.walk(ast.parse(path.read_bytes()))
        if branches_on_kind(node, tables=name != FOREIGN_NAMES)
    ]
    assert not found, "Read a field of the kind's Provider instead."


@pytest.mark.parametrize(
    "code",
    [
        'upstream.kind == "vllm"',
        '"gemini" != kind',
        'kind in ("openai", other)',
        'provider is PROVIDERS["ollama"]',
        'HOSTED = {"anthropic", "gemini"}',
        'NAMES = {"gemini": "gcp.gemini"}',
        'match kind:\n    case "vllm": pass',
    ],
)
def test_the_search_for_branches_finds_each_way_to_write_one(code):
    assert any(map(branches_on_kind, ast.walk(ast.parse(code))))


def test_the_types_of_kinds_name_the_records():
    assert get_args(Kind) == tuple(PROVIDERS)
    on_site = tuple(kind for kind, each in PROVIDERS.items() if each.hosted != "always")
    assert get_args(OnSiteKind) == on_site


def test_the_records_routes_are_the_names_of_the_endpoints():
    names = {each.name for each in vars(endpoints).values() if isinstance(each, endpoints.Endpoint)}
    assert {route for each in PROVIDERS.values() for route in each.routes} == names


@pytest.mark.parametrize(
    ("kind", "issuer"),
    [
        ("vllm", "vllm"),
        ("openai", "openai http://127.0.0.1:1 first"),
        ("anthropic", "anthropic http://127.0.0.1:1 "),
        ("gemini", "gemini http://127.0.0.1:1 "),
        ("ollama", "ollama"),
    ],
)
def test_issuers_keep_the_names_that_clients_conversations_carry(kind, issuer):
    settings = schema.Upstream(name="first", base_url="http://127.0.0.1:1", kind=kind)
    assert Upstream(settings, Server(settings, 1), None).target.issuer == issuer


def table(*rows):
    head, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join(["", head, "|---" * len(rows[0]) + "|", *body, "", ""])


def test_the_manuals_table_of_kinds_is_that_of_the_records():
    expected = table(
        ("`kind`", "A usual `base_url`", "The key goes in", "Health check", "Hosted"),
        *(
            (
                *(
                    f"`{cell}`"
                    for cell in (kind, each.usual_url, each.key_header, each.health_path)
                ),
                each.hosted.replace("_", " "),
            )
            for kind, each in PROVIDERS.items()
        ),
    )
    assert expected in PAGE.read_text(), f"docs/providers.md should have:\n{expected}"


def treatment(route, provider):
    if route in provider.routes:
        return "passes"
    if route == "count_tokens":
        return "estimated"
    if route not in {each.name for each in endpoints.ENDPOINTS}:
        return "no"
    if route == "embeddings":
        try:
            translate.plan(route, {"input": "a"}, translate.Target(provider.kind, "m", "issuer"))
        except ApiError:
            return "no"
    return "translated"


def test_the_manuals_table_of_routes_is_that_of_the_records():
    routes = (*endpoints.ENDPOINTS, *endpoints.UNTRANSLATED)
    expected = table(
        ("Route", *(f"`{kind}`" for kind in PROVIDERS)),
        *(
            (f"`{route.path}`", *(treatment(route.name, each) for each in PROVIDERS.values()))
            for route in routes
        ),
    )
    assert expected in PAGE.read_text(), f"docs/providers.md should have:\n{expected}"
