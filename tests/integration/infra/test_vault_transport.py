"""Where the token goes and how long Vault may take, against servers that misbehave."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairgate.infra.config import schema, values
from fairgate.infra.config.diagnostics import ConfigError
from fairgate.infra.config.load import load_config
from fairgate.infra.config.secrets import SecretError, read_secret
from fairgate.infra.config.vault import client, kv
from tests.support.receivers import HttpReceiver, answer, endless, private_tls

SECRET = answer(200, b'{"data": {"data": {"key": "the-value-of-the-key"}}}')


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "vault.token").write_text("the-token")
    return tmp_path / "vault.token"


@pytest.fixture
def read(token_file):
    def read(server, **settings):
        token = schema.SecretRef("file", str(token_file))
        vault = schema.Vault(address=server.url, token_file=token, **settings)
        return read_secret(schema.SecretRef("vault", "kv/a/b#key", vault))

    return read


@pytest.fixture
def config_for(token_file):
    def write(server):
        file = token_file.with_name("gateway.hcl")
        file.write_text(f"""cache_isolation = "none"
master_key_file = "vault:kv/a#key"
metrics_token_file = "vault:kv/b#key"
vault {{
  address = "{server.url}"
  token_file = "vault.token"
}}""")
        return file

    return write


def test_many_readers_make_one_request(read):
    with HttpReceiver(SECRET) as server, ThreadPoolExecutor(8) as threads:
        found = set(threads.map(lambda _: read(server, namespace="labs/gpu"), range(8)))
    [request] = server.requests
    assert (found, request.path) == ({"the-value-of-the-key"}, "/v1/kv/data/a/b")
    assert request.headers["X-Vault-Token"] == "the-token"
    assert request.headers["X-Vault-Namespace"] == "labs/gpu"


def test_an_expired_value_is_not_served_while_vault_is_down(read, monkeypatch):
    monkeypatch.setattr(kv, "monotonic", lambda: 0)
    with HttpReceiver(SECRET) as server:
        read(server)
    assert read(server) == "the-value-of-the-key"
    monkeypatch.setattr(kv, "monotonic", lambda: 300)
    with pytest.raises(SecretError, match="cannot reach Vault"):
        read(server)


def test_a_redirect_does_not_take_the_token_elsewhere(read):
    with HttpReceiver(SECRET) as elsewhere:
        redirect = answer(307, headers=f"Location: {elsewhere.url}/v1/kv/data/a/b\r\n")
        with HttpReceiver(redirect) as server, pytest.raises(SecretError, match="not followed"):
            read(server)
    assert elsewhere.requests == []


def test_the_environment_has_no_say(config_for, tmp_path):
    # In a process of its own, because hvac reads some variables when it is imported.
    script = """if True:
        import pathlib, sys
        from fairgate.infra.config.load import load_config
        load_config(pathlib.Path(sys.argv[1]), check_secrets=False)
        assert "hvac" not in sys.modules and "requests" not in sys.modules
        load_config(pathlib.Path(sys.argv[1]))
    """
    (tmp_path / ".vault-token").write_text("from-home")
    (tmp_path / ".netrc").write_text("default login user password from-netrc\n")
    with HttpReceiver(SECRET) as server, HttpReceiver(SECRET) as elsewhere:
        environment = {"PATH": os.defpath, "HOME": str(tmp_path)}
        environment |= dict.fromkeys(["HTTP_PROXY", "http_proxy", "VAULT_ADDR"], elsewhere.url)
        names = ["TOKEN", "NAMESPACE", "CACERT", "CLIENT_CERT", "CLIENT_KEY"]
        environment |= {f"VAULT_{name}": "from-the-environment" for name in names}
        command = [sys.executable, "-c", script, config_for(server)]
        subprocess.run(command, env=environment, check=True)
    assert elsewhere.requests == []
    names = ["X-Vault-Token", "X-Vault-Namespace", "Authorization"]
    sent = [[request.headers[name] for name in names] for request in server.requests]
    assert sent == [["the-token", None, None]] * 2


def test_a_private_authority_is_trusted_only_through_ca_file(read, tmp_path, monkeypatch):
    tls, ca_file = private_tls(tmp_path)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(ca_file))
    with HttpReceiver(SECRET, tls=tls) as server:
        with pytest.raises(SecretError, match="TLS handshake failed"):
            read(server)
        assert server.requests == []
        assert read(server, ca_file=ca_file) == "the-value-of-the-key"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (endless(b"HTTP/1.1 200 -\r\n\r\n", b"x" * 65536), "larger than 1 MiB"),
        (endless(b"HTTP/1.1 307 -\r\nLocation: /\r\n\r\n", b"x" * 65536), "larger than 1 MiB"),
        (answer(200, b"<html>the-token</html>"), "not that of a KV version 2"),
        (answer(200, b'{"data": {"key": "version 1"}}'), "not that of a KV version 2"),
        (answer(500, b'{"errors": ["the-token"]}'), "HTTP 500"),
        (lambda out: out.write(b"the-token\r\n\r\n"), "connection failed"),
    ],
)
def test_a_bad_answer_from_vault_names_the_cause(read, response, expected):
    with HttpReceiver(response) as server, pytest.raises(SecretError, match=expected) as caught:
        read(server)
    assert "the-token" not in str(caught.value)


@pytest.mark.parametrize("start", [b"HTTP/1.1 200 -\r\nA: ", b"HTTP/1.1 200 -\r\n\r\n"])
def test_a_trickle_does_not_extend_the_time_limit(read, monkeypatch, start):
    monkeypatch.setattr(client, "TIMEOUT", 0.2)
    trickle = endless(start, b"x", pause=0.02)
    with HttpReceiver(trickle) as server, pytest.raises(SecretError, match="no answer within"):
        read(server)


def test_plain_http_off_loopback_never_gets_the_token(read, config_for, monkeypatch):
    monkeypatch.setattr(values, "is_loopback", lambda host: False)
    with HttpReceiver(SECRET) as server:
        with pytest.raises(ConfigError, match="use https") as caught:
            load_config(config_for(server))
        with pytest.raises(SecretError, match="must use https"):
            read(server)
    assert (len(caught.value.diagnostics), server.requests) == (1, [])


def test_a_vault_that_is_out_of_order_is_reported_once(config_for):
    with HttpReceiver(answer(503)) as server:
        load_config(config_for(server), check_secrets=False)
        assert server.requests == []
        with pytest.raises(ConfigError, match=r":5:13: .* sealed") as caught:
            load_config(config_for(server))
    assert (len(caught.value.diagnostics), len(server.requests)) == (1, 1)


@pytest.mark.parametrize("token", ["", "two\nlines"])
def test_a_bad_token_is_reported_once(config_for, token_file, token):
    token_file.write_text(token)
    with HttpReceiver(SECRET) as server, pytest.raises(ConfigError) as caught:
        load_config(config_for(server))
    assert ([each.line for each in caught.value.diagnostics], server.requests) == ([6], [])
