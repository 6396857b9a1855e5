import subprocess

import pytest

from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.load import load_config
from tests.support.processes import FAIRGATE, model_block, write_config

KEY = 'signing_key_file = "audit.key"\n'


def load(folder, settings):
    blocks = (
        model_block("m", "http://127.0.0.1:1") + 'export "archive" {\nkind = "file"\npath = "a"\n}'
    )
    path = write_config(folder, f"{blocks}\naudit {{\n{settings}\n}}")
    return load_config(path, check_secrets=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('anchor = "archive"', "anchor needs signing_key_file"),
        ('retention = { system = "24h" }', "retention needs signing_key_file"),
        (KEY + 'anchor = "archiv"', 'did you mean "archive"'),
        (KEY + 'anchor_max_lag = "1m"', "needs anchor"),
        (KEY + 'retention = { system = "23h" }', "at least 24h"),
        (KEY + 'retention = { tools = "24h" }', "no kind of entry"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        load(tmp_path, settings)
    assert len(refusal.value.diagnostics) == 1


def test_a_retention_that_could_never_apply_is_pointed_out(tmp_path):
    warnings = load(tmp_path, KEY + 'retention = { tool = "24h" }').warnings
    assert any("nothing is pruned" in warning.message for warning in warnings)


@pytest.mark.parametrize("name", ["signing_key_file", "previous_signing_key_file"])
def test_check_config_refuses_a_malformed_key_without_showing_it(tmp_path, name):
    (tmp_path / "audit.key").write_text("0f" * 32)
    (tmp_path / "bad.key").write_text("not-a-signing-key")
    settings = f'{name} = "bad.key"\n' + KEY * (name != "signing_key_file")
    command = [*FAIRGATE, "check-config", "-c", write_config(tmp_path, f"audit {{\n{settings}}}")]
    checked = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (checked.returncode, checked.stderr.count(f" {name}: ")) == (1, 1), checked.stderr
    assert "audit.key" not in checked.stderr
    assert "not-a-signing-key" not in checked.stderr
