"""HTTPS through a proxy's tunnel."""

import asyncio
import contextlib
import ssl

import httpx
import pytest
import trustme

from fairgate.infra.transport.adapter import Transport, fetch
from fairgate.infra.transport.proxied import ProxiedOrigin
from tests.support.scripted import ScriptedUpstream, http_answer, send


async def pipe(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)


@pytest.mark.parametrize(
    ("allowed", "trusted", "error"),
    [(True, True, None), (False, True, "proxy refused"), (True, False, "certificate")],
)
async def test_a_tunnel(tmp_path, allowed, trusted, error):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    heads = []

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 %d X\r\n\r\n" % (200 if allowed else 403))
        there, back = await asyncio.open_connection("127.0.0.1", httpx.URL(upstream.url).port)
        await asyncio.gather(pipe(reader, back), pipe(there, writer))

    proxy = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    with contextlib.closing(ScriptedUpstream(tls=tls)) as upstream, contextlib.closing(proxy):
        upstream.always(send(http_answer(200, b"x" * 300_000)))
        address = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        origin = ProxiedOrigin(
            upstream.url, address, connect_timeout=30, ca_file=(trusted and ca) or None
        )
        request = httpx.Request(
            "POST", f"{upstream.url}/a", headers={"key": "secret"}, content=b"b"
        )
        with (
            pytest.raises(httpx.TransportError, match=error) if error else contextlib.nullcontext()
        ):
            assert await fetch(Transport(origin), request, 10**6) == (200, b"x" * 300_000)
        origin.close()
        await asyncio.sleep(0.05)
    assert (heads[0].startswith(b"CONNECT"), b"secret" in heads[0]) == (True, False)
    assert [seen.body for seen in upstream.seen] == ([] if error else [b"b"])
