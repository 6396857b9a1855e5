import pytest
import trustme
from cryptography.hazmat.primitives import serialization

TLS = 'tls {\ncert_file = "cert.pem"\nkey_file = "key.pem"\n}'
PRIVATE_CA = 'model m { upstream u {\nca_file = "ca.pem"\nbase_url = "https://h"\n} }'


@pytest.fixture
def authority(folder):
    authority = trustme.CA()
    leaf = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(folder.root / "ca.pem")
    leaf.cert_chain_pems[0].write_to_path(folder.root / "cert.pem")
    leaf.private_key_pem.write_to_path(folder.root / "key.pem")
    return authority


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("master.key", b" \n", "is empty"),
        ("master.key", "clé".encode() * 9, "printable ASCII"),
        ("master.key", b"first line\nsecond line", "printable ASCII"),
        ("master.key", bytes(range(256)), "is not text"),
        ("salt.key", b"s" * 31 + b"\n", "has 31 bytes, but needs at least 32"),
    ],
)
def test_unusable_secrets(folder, name, content, expected):
    (folder.root / name).write_bytes(content)
    assert expected in folder.error("")


def test_a_short_master_key_is_a_warning(folder):
    (folder.root / "master.key").write_text("short")
    assert "warning: the master key is under 16 bytes" in str(folder.load("").warnings[-1])


def test_secrets_are_checked_in_every_block_unless_told_not_to(folder):
    text = """metrics_token_file = "a.key"
        model m { upstream u {
          key_file = "env:FAIRGATE_TEST_UNSET"
          base_url = "http://h"
        } }"""
    assert folder.errors(text) == [
        f"1:22: metrics_token_file: cannot read {folder.root}/a.key: no such file or directory",
        "3:22: key_file: environment variable FAIRGATE_TEST_UNSET is not set",
    ]
    assert folder.config(f"{text}\n{TLS}", check_secrets=False).tls is not None


@pytest.mark.usefixtures("authority")
def test_valid_certificates(folder):
    config = folder.config(f"{TLS}\n{PRIVATE_CA}")
    assert config.tls.key_file == folder.root / "key.pem"
    assert config.model[0].upstream[0].ca_file == folder.root / "ca.pem"


@pytest.mark.usefixtures("authority")
@pytest.mark.parametrize(("name", "line"), [("cert.pem", 2), ("key.pem", 3), ("ca.pem", 6)])
def test_a_broken_or_missing_pem_file_is_blamed(folder, name, line):
    text = f"{TLS}\n{PRIVATE_CA}"
    (folder.root / name).write_text("rubbish")
    assert folder.error(text).startswith(f"{line}:")
    (folder.root / name).unlink()
    assert folder.error(text).endswith(f"{name}: no such file or directory")


def test_the_key_of_another_certificate(folder, authority):
    authority.issue_cert("other").private_key_pem.write_to_path(folder.root / "key.pem")
    assert "not a usable PEM private key for cert_file (key values mismatch)" in folder.error(TLS)


@pytest.mark.usefixtures("authority")
def test_an_encrypted_key_does_not_prompt(folder):
    path = folder.root / "key.pem"
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    encryption = serialization.BestAvailableEncryption(b"passphrase")
    path.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    assert folder.error(TLS).endswith("the key is protected by a passphrase")


def test_half_a_tls_block(folder):
    assert folder.error('tls { key_file = "salt.key" }').startswith("1:1: cert_file is required")
