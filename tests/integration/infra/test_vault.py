"""Secrets read from and written to a real Vault."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairgate.infra.config import schema
from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.load import load_config
from fairgate.infra.config.secrets import (
    SecretError,
    forget_cached_secrets,
    read_secret,
    read_secret_bytes,
)
from fairgate.infra.config.vault import kv, parse_reference, write_field


@pytest.fixture
def path():
    return f"tests/{secrets.token_hex(6)}"


@pytest.fixture
def token_file(vault, tmp_path):
    (tmp_path / "token").write_text(vault.token + "\n")
    return tmp_path / "token"


@pytest.fixture
def settings(vault, token_file):
    return schema.Vault(address=vault.address, token_file=schema.SecretRef("file", str(token_file)))


@pytest.fixture
def ref(settings, path):
    return lambda tail="#key": schema.SecretRef("vault", f"secret/{path}{tail}", settings)


@pytest.fixture
def write(settings, path):
    def write(field, value):
        write_field(settings, parse_reference(f"vault:secret/{path}#{field}"), value)

    return write


def test_a_reference_reads_its_field_and_version(vault, path, ref):
    vault.write(path, {"key": "first"})
    vault.write(path, {"key": " second\n", "other": "é"})
    assert read_secret(ref()) == "second"
    assert read_secret(ref("#key?version=1")) == "first"
    assert read_secret_bytes(ref("#other")) == "é".encode()


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("/absent#key", "no such secret or version"),
        ("#key?version=9", "no such secret or version"),
        ("#absent", "no such field"),
        ("#number", "not a string"),
        ("#blank", "is empty"),
        ("#huge", "larger than 64 KiB"),
    ],
)
def test_errors_name_the_reference_and_no_secret(vault, path, ref, tail, expected):
    vault.write(path, {"key": "hunter2", "number": 7, "blank": " ", "huge": "hunter2" * 10_000})
    with pytest.raises(SecretError, match=expected) as caught:
        read_secret(ref(tail))
    assert f"vault:secret/{path}{tail}" in str(caught.value)
    assert "hunter2" not in str(caught.value)
    assert vault.token not in str(caught.value)


def test_a_value_is_cached_until_it_expires_or_is_forgotten(vault, path, ref, monkeypatch):
    def read_after_writing(value, now):
        vault.write(path, {"key": value})
        monkeypatch.setattr(kv, "monotonic", lambda: now)
        return read_secret(ref())

    assert read_after_writing("one", now=0) == "one"
    assert read_after_writing("two", now=299) == "one"
    assert read_after_writing("three", now=300) == "three"
    forget_cached_secrets()
    assert read_after_writing("four", now=300) == "four"


def test_the_token_is_read_afresh(vault, path, ref, token_file):
    vault.write(path, {"key": "value"})
    token_file.write_text("expired")
    with pytest.raises(SecretError, match="denied"):
        read_secret(ref())
    token_file.write_text(vault.token_for(path, "read"))
    assert read_secret(ref()) == "value"


def test_writing_needs_only_patch_and_create(vault, path, write, token_file):
    token_file.write_text(vault.token_for(path, "patch", "create"))
    write("key", "one")
    write("other", "kept")
    write("key", "two")
    assert vault.read(path) == {"key": "two", "other": "kept"}


def test_writers_that_create_one_secret_together_lose_nothing(vault, path, write, token_file):
    token_file.write_text(vault.token_for(path, "patch", "create"))
    fields = list("abcdefgh")
    with ThreadPoolExecutor(len(fields)) as threads:
        list(threads.map(write, fields, fields))
    assert vault.read(path) == {field: field for field in fields}


def test_a_write_is_seen_at_once_and_revives_a_deleted_secret(vault, path, ref, write):
    write("key", "one")
    assert read_secret(ref()) == "one"
    vault.http.delete(f"/v1/secret/data/{path}").raise_for_status()
    write("key", "two")
    assert read_secret(ref()) == "two"


def test_a_refused_write_names_the_cause(vault, path, write, token_file):
    with pytest.raises(SecretError, match="a version never changes"):
        write("key?version=1", "hunter2")
    for rights in (["read"], ["patch"]):
        token_file.write_text(vault.token_for(path, *rights))
        with pytest.raises(SecretError, match=r"cannot write .* denied") as caught:
            write("key", "hunter2")
        assert "hunter2" not in str(caught.value)


def test_loading_checks_what_vault_holds(vault, path, tmp_path, monkeypatch):
    vault.write(path, {"master": "m" * 32, "salt": "short"})
    monkeypatch.setenv("THE_TOKEN", vault.token)
    file = tmp_path / "gateway.hcl"
    file.write_text(f"""master_key_file = "vault:secret/{path}#master"
cache_salt_key_file = "vault:secret/{path}#salt"
metrics_token_file = "vault:secret/{path}#metrics"
vault {{
  address = "{vault.address}"
  token_file = "env:THE_TOKEN"
}}""")
    with pytest.raises(ConfigError) as caught:
        load_config(file)
    salt, metrics = caught.value.diagnostics
    assert (salt.line, "has 5 bytes" in salt.message) == (2, True)
    assert (metrics.line, "no such field" in metrics.message) == (3, True)
    assert read_secret(load_config(file, check_secrets=False).config.master_key_file) == "m" * 32
