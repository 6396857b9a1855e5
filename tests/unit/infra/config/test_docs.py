"""The reference page and the example, against the schema and the loader."""

import re
from decimal import Decimal
from pathlib import Path

import pytest

from fairgate.infra.config.checks.models import GATEWAY_FIELDS
from fairgate.infra.config.convert import Converter
from fairgate.infra.config.diagnostics import Report
from fairgate.infra.config.fields import walk_schema
from fairgate.infra.config.hcl.parse import parse
from fairgate.infra.config.schema import Config
from fairgate.infra.config.secrets import ensure_secret_file
from tests.system.docs.settings import description, heading, with_current_settings

ROOT = Path(__file__).parents[4]
PAGE = (ROOT / "docs" / "configuration.md").read_text(encoding="utf-8")
SETTINGS = re.search(r"(?ms)^## Settings\n(.*?)^## ", PAGE)[1]
SECTIONS = dict(re.findall(r"(?ms)^### ([^\n]+)\n(.*?)(?=^##|\Z)", SETTINGS))


def rows(title):
    return dict(re.findall(r"^\| `(\w+)` \| (.+?) \|", SECTIONS.get(title, ""), re.MULTILINE))


def test_the_settings_on_the_page_are_current():
    assert with_current_settings(PAGE) == PAGE, "run `python -m tests.system.docs.settings`"


def test_every_setting_and_block_has_a_description():
    assert [(*path, each.key) for path, each in walk_schema(Config) if not description(each)] == []


def test_the_page_lists_exactly_the_settings_and_blocks():
    fields = list(walk_schema(Config))
    settings = {(heading(path), field.key) for path, field in fields if field.block is None}
    assert {(title, key) for title in SECTIONS for key in rows(title)} == settings
    assert {heading((*path, field.key)) for path, field in fields if field.block} <= set(SECTIONS)


def test_the_page_gives_the_real_defaults():
    for path, field in walk_schema(Config):
        written = rows(heading(path)).get(field.key)
        if written is None:
            continue
        assert (written == "required") == field.required, field.key
        documented = None
        if written.startswith("`"):
            text = f"a = {written.strip('`')}"
            report = Report("page", text)
            value = parse(text, report).body[0].value
            documented = Converter(Path(), report).convert(field.key, field.annotation, value)
        assert documented == field.default, field.key


def test_the_page_names_the_fields_that_the_gateway_controls():
    assert {name for name in GATEWAY_FIELDS if f"`{name}`" not in SECTIONS["`model`"]} == set()


@pytest.fixture
def with_keys(folder):
    for name in ("master", "cache-salt", "vllm"):
        ensure_secret_file(folder.root / ".fairgate" / f"{name}.key")
    return folder


def test_the_example_loads_without_warnings(with_keys):
    loaded = with_keys.load((ROOT / "examples" / "gateway.hcl").read_bytes(), bare=True)
    assert loaded.warnings == []
    assert [org.share for org in loaded.config.org] == [Decimal("0.8125"), Decimal("0.1875")]


def test_the_file_and_the_diagnostics_on_the_page(with_keys):
    text = re.search(r"```hcl\n(.*?)```", PAGE, re.DOTALL)[1]
    assert with_keys.load(text, bare=True).warnings == []
    broken = text.replace("capacity", "capcity").replace('pool = "gpus"', 'pool = "gpu"')
    shown = re.findall(r"^gateway\.hcl:(.*)", PAGE, re.MULTILINE)
    assert with_keys.errors(broken, bare=True) == shown
