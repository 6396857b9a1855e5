"""The `export`, `logging` and `sidecar` blocks."""

import re
from pathlib import Path

import pytest

from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.load import load_config
from fairgate.infra.config.transfer import config_from_json, config_to_json
from tests.support.exporting import LOCAL, logging_block
from tests.support.processes import model_block, write_config

S3 = """
export "s3" {
  kind = "s3"
  endpoint = "https://s3.example.org"
  bucket = "audit"
  access_key_file = "env:ACCESS"
  secret_key_file = "s3.secret"
  # more
}
"""


def load(folder, settings):
    text = model_block("m", "http://127.0.0.1:1") + settings
    return load_config(write_config(folder, text), check_secrets=False).config


def s3_with(line):
    return S3.replace("# more", line)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('export "e" { kind = "gcs" }', '"gcs" is not implemented'),
        ('export "e" { kind = "ftp" }', 'expected "s3" or "file"'),
        ('export "e" { kind = "file" }', "needs a path"),
        ('export "e" {}', "kind"),
        (LOCAL.replace('"local"', '"../up"'), "invalid export name"),
        (LOCAL.replace("}", 'lock_mode = "COMPLIANCE"\n}'), "lock_mode is for an export of kind"),
        (S3.replace("https", "http"), "plain http is for loopback only"),
        (S3.replace('"audit"', '"s3://audit"'), "expected only its name"),
        (S3.replace('bucket = "audit"', ""), "needs bucket"),
        (S3.replace("bucket", "buckit"), "buckit"),
        (s3_with('prefix = "../a"'), "prefix: use"),
        (s3_with('path = "a"'), "here it is prefix"),
        (s3_with('region = "eu west"'), "region"),
        (s3_with('lock_mode = "COMPLIANCE"'), "needs a retention"),
        (s3_with('retention = "1h"'), "needs a lock_mode"),
        (s3_with('lock_mode = "COMPLIANCE"\nretention = "365d"'), 'write "8760h"'),
        (s3_with('lock_mode = "COMPLIANCE"\nretention = "999999h"'), "must be between"),
        (LOCAL + logging_block(teams=["a3"]), 'unknown team "a3"'),
        (LOCAL + logging_block(teams=[]), "name at least one"),
        (LOCAL + 'logging "l" { destination = "local" }', "teams"),
        (LOCAL + 'logging "l" { teams = ["a1"] }', "destination"),
        (LOCAL + logging_block(destination="locl"), 'did you mean "local"'),
        (LOCAL + logging_block("one") + logging_block("two"), 'already in logging "one"'),
        (LOCAL + logging_block(lock=True), "has no lock_mode"),
        (LOCAL + logging_block(max_content_bytes=2**24 + 1), "must be between"),
        ('sidecar "exportr" {}', 'did you mean "exporter"'),
        ('sidecar "mcp" { urls = ["https://a.example.org"] }', "needs a token_file"),
        ('sidecar "mcp" { token_file = "a" }', "is for a sidecar with urls"),
    ],
)
def test_one_mistake_gives_one_message(tmp_path, settings, message):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, settings)
    [line] = str(caught.value).splitlines()
    assert message in line


@pytest.mark.parametrize("lock", ["", 'lock_mode = "GOVERNANCE"\nretention = "1h"'])
def test_an_anchor_without_a_lock_is_a_warning(tmp_path, lock):
    audit = 'audit {\n anchor = "s3"\n signing_key_file = "audit.key"\n}'
    loaded = load_config(write_config(tmp_path, s3_with(lock) + audit), check_secrets=False)
    assert any("not locked" in str(warning) for warning in loaded.warnings) == (not lock)


def test_the_documented_exports_load_and_reach_a_sidecar_unchanged(tmp_path):
    page = (Path(__file__).parents[4] / "docs" / "audit.md").read_text()
    vault = 'vault {\n address = "https://vault.example.org"\n token_file = "env:TOKEN"\n}\n'
    blocks = "".join(re.findall(r"(?s)```hcl\n(.*?)```", page))
    config = load(tmp_path, vault + re.sub(r"teams( *)= .*", 'teams = ["a1"]', blocks))
    assert config.export[0].secret_key_file.vault == config.vault
    assert config_from_json(config_to_json(config)) == config
