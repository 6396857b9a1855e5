"""The connection helper, against a real server."""

import asyncio

import pytest
import trustme
import uvloop
from msgspec.structs import replace

from fairgate.infra.config.schema import SecretRef
from fairgate.infra.valkey import Valkey, ValkeyError
from tests.support.valkey import ValkeyServer, find_valkey, valkey  # noqa: F401


@pytest.fixture
def server(valkey):  # noqa: F811
    return valkey


async def test_commands_keep_their_order_and_a_refusal_fails_only_its_own(server):
    client = Valkey(server.settings())
    key = client.key("n")
    assert await asyncio.gather(*(client.call("INCR", key) for _ in range(50))) == [*range(1, 51)]
    with pytest.raises(ValkeyError, match="refused a command"):
        await client.call("HGET", key, "field")
    assert await client.call("GET", key) == b"50"
    await client.close()


async def test_values_of_every_kind_and_size_come_back(server):
    client, large = Valkey(server.settings()), b"\r\n$-1\r\n\xff" * 500_000
    await client.call("MSET", "large", large, "empty", "", "é", 1.5)
    assert await client.call("MGET", "empty", "large", "none", "é") == [b"", large, None, b"1.5"]
    assert await client.call("EVAL", "return {-1, {}, {0}}", 0) == [-1, [], [0]]
    await client.close()


async def test_a_hung_server_is_given_up_and_found_again(server, monkeypatch):
    monkeypatch.setattr("fairgate.infra.valkey.RETRY_SECONDS", 0)
    client = Valkey(server.settings(timeout=0.5))
    await client.call("PING")
    server.pause()
    try:
        for _ in ("on the open connection", "on a new one"):
            with pytest.raises(ValkeyError, match="does not answer"):
                await client.call("PING")
    finally:
        server.resume()
    assert await client.call("PING") == b"PONG"
    await client.close()


@pytest.mark.parametrize(
    ("url", "why"),
    [
        ("valkey://:hunter2@127.0.0.1:{port}", "refused the user or the password"),
        ("valkey://127.0.0.1:hunter2", "the URL must be"),
        ("valkey://127.0.0.1:{port}/hunter2", "the URL must be"),
        ("hunter2", "the URL must be"),
    ],
)
async def test_a_failure_says_why_without_the_url(server, tmp_path, url, why):
    (tmp_path / "url").write_text(url.format(port=server.port))
    settings = replace(server.settings(), url_file=SecretRef("file", str(tmp_path / "url")))
    with pytest.raises(ValkeyError, match=why) as caught:
        await Valkey(settings).call("PING")
    assert "hunter2" not in str(caught.value)


def test_tls_trusts_the_ca_file_and_no_stranger(tmp_path):
    authority, pem, ca_file = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca_file)

    async def connect(secure):
        client = Valkey(secure.settings(ca_file=ca_file))
        assert await client.call("PING") == b"PONG"
        await client.close()
        with pytest.raises(ValkeyError, match="TLS handshake failed"):
            await Valkey(secure.settings()).call("PING")

    with ValkeyServer(find_valkey(), tls=(pem, pem)) as secure:
        uvloop.run(connect(secure))  # the gateway's loop, which has a TLS of its own
