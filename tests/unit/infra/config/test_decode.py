from decimal import Decimal
from pathlib import Path
from typing import Annotated

import pytest
from msgspec import Meta

from fairgate.infra.config.decode import decode
from fairgate.infra.config.diagnostics import Report
from fairgate.infra.config.findings import Findings
from fairgate.infra.config.hcl.parse import parse
from fairgate.infra.config.schema import Address, Block, Limits, SecretRef

UPSTREAM = 'upstream "u" { base_url = "http://engine" }'


def test_values_get_their_types(folder):
    config = folder.config(f"""
        listen = "[::1]:9"
        store {{ fail_closed = false }}
        health {{ interval = "1m30s" }}
        pool "p" {{ capacity = "16" }}
        model "m" {{
          class = "batch"
          extra_fields = ["a", "b"]
          cost {{ input_per_mtok = 0.1 + 0.2 }}
          {UPSTREAM}
        }}""")
    [model] = config.model
    assert config.listen == Address("::1", 9)
    assert config.store.fail_closed is False
    assert config.health.interval == 90
    assert repr(config.pool[0].capacity) == "16"
    assert (model.name, model.class_, model.extra_fields) == ("m", "batch", ("a", "b"))
    assert repr(model.cost.input_per_mtok) == "Decimal('0.3')"
    assert model.cost.cached_per_mtok is None
    assert config.limits == Limits()


@pytest.mark.parametrize(("text", "retries"), [("", 2), ("retries = null", 2), ("retries = 0", 0)])
def test_absent_is_not_zero(folder, text, retries):
    assert folder.config(text).retries == retries


def test_paths_start_at_the_folder_of_the_file(folder, monkeypatch):
    monkeypatch.chdir(folder.root.parent)
    monkeypatch.setenv("HOME", "/home/someone")
    folder.file = Path(folder.root.name, "gateway.hcl")
    config = folder.config("")
    assert config.state_dir == folder.root / ".fairgate"
    assert config.master_key_file == SecretRef("file", str(folder.root / "master.key"))
    assert folder.config('state_dir = "/var/x"').state_dir == Path("/var/x")
    assert folder.config('state_dir = "~/x"').state_dir == Path("/home/someone/x")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("retrys = 1", '1:1: unknown setting "retrys" at the top level; did you mean "retries"?'),
        ("limit {}", '1:1: unknown block "limit" at the top level; did you mean "limits"?'),
        (
            "overcommit = 1",
            '1:1: unexpected setting "overcommit" at the top level; it belongs in the pool block',
        ),
        (
            'team "t" {}',
            '1:1: unexpected block "team" at the top level; it belongs in the org block',
        ),
        (
            "halflife = 1",
            '1:1: unknown setting "halflife" at the top level; '
            'did you mean "half_life" in the fairshare block?',
        ),
        ('org "o" { name = "x" }', '1:11: unknown setting "name" in the org block'),
        ("retries = 1\nretries = 1", '2:1: duplicate setting "retries"; the first is on line 1'),
        ("store {}\nstore {}", '2:1: duplicate block "store"; the first is on line 1'),
        ('org "o" {}\norg o {}', '2:1: duplicate org "o"; the first is on line 1'),
        ("org {}", '1:1: this block needs a name: org "NAME" { }'),
        ('org "a" "b" {}', "1:9: the org block takes one label, its name"),
        ('store "a" {}', "1:7: the store block takes no label"),
        ("store {}\nstore = {}", '2:1: store is a block, so it takes no "="; write store { ... }'),
        ("retries {}", "1:1: retries is a setting, not a block; write retries = ..."),
        ('pool "p" {}', "1:1: capacity is required in the pool block"),
        ('pool "p" { capacity = null }', "1:23: capacity is required in the pool block"),
        ('pool "p" { capacity = 0 }', "1:23: capacity: must be between 1 and 1048576"),
        ("retries = 1.5", "1:11: retries: expected a whole number"),
        ("retries = true", "1:11: retries: expected a number, found a boolean"),
        ('retries = "many"', "1:11: retries: expected a number, found a string"),
        ("store { fail_closed = 1 }", "1:23: fail_closed: expected true or false, found a number"),
        ('org "o" { share = -0.1 }', "1:19: share: must not be negative"),
        (
            "key_cache_ttl = 30",
            '1:17: key_cache_ttl: a duration is a string with a unit, like "30s"',
        ),
        ("listen = 80", '1:10: listen: an address is a string, like "127.0.0.1:8080" or ":8080"'),
        ("state_dir = 3.10", "1:13: state_dir: expected a string in double quotes, found a number"),
        (
            'store { kind = "postgresql" }',
            '1:16: kind: expected "sqlite", "memory" or "postgres"; did you mean "postgres"?',
        ),
    ],
)
def test_one_mistake_gives_one_message(folder, text, expected):
    assert folder.error(text) == expected


def test_each_bad_item_of_a_list_is_reported(folder):
    errors = folder.errors(f'model "m" {{\nextra_fields = [1, "a", null]\n{UPSTREAM}\n}}')
    assert [error.split(": ")[0] for error in errors] == ["2:17", "2:25"]


class Rule(Block, frozen=True, kw_only=True):
    weight: Annotated[float, Meta(gt=0, lt=2)] | None = None


class Spool(Block, frozen=True, kw_only=True):
    name: Annotated[str, Meta(pattern="^[a-z]+$", max_length=4)] = "main"
    path: Path = Path("spool")


class Custom(Block, frozen=True, kw_only=True):
    ports: Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(min_length=1)] = (1,)
    prices: dict[str, Decimal] = {}  # noqa: RUF012
    spool: Spool = Spool()
    rule: tuple[Rule, ...] = ()


def decode_custom(text):
    report = Report("f", text)
    result = decode(Custom, parse(text, report), Path("/etc"), Findings(report))
    return result, [each.message for each in report.errors]


def test_a_new_schema_needs_no_code():
    text = "ports = [80, 443]\nprices = {a = 0.5}\nrule { weight = 1.5 }\nrule {}"
    assert decode_custom(text) == (
        Custom(
            ports=(80, 443),
            prices={"a": Decimal("0.5")},
            spool=Spool(path=Path("/etc/spool")),
            rule=(Rule(weight=1.5), Rule()),
        ),
        [],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ports = [0]", "ports: must be at least 1"),
        ("ports = []", "ports: must have a length of at least 1"),
        ("ports = 1", "ports: expected a list in [ ], found a number"),
        ("prices = []", "prices: expected an object in { }, found a list"),
        ("rule { weight = 0 }", "weight: must be more than 0"),
        ("rule { weight = 2 }", "weight: must be less than 2"),
        ('spool { name = "A" }', "name: must match ^[a-z]+$"),
        ('spool { name = "abcde" }', "name: must have a length of at most 4"),
    ],
)
def test_constraints_come_from_the_schema(text, expected):
    assert decode_custom(text)[1] == [expected]
