"""The MCP SDK finds the provider from a 401, registers there, signs in and lists tools."""

import asyncio

import httpx2
from mcp import Client
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.e2e.admin.api.office import ORGS
from tests.e2e.tenancy.identity.campus import jwt_block, reload
from tests.support.processes import client
from tests.support.tool_servers import MODERN, Puppet, allow, server_block

METADATA = "/.well-known/oauth-protected-resource/mcp"


def test_the_sdk_discovers_the_provider(lab, provider, request):
    server = Puppet()
    request.addfinalizer(server.close)
    block = jwt_block(provider.url, 'scopes = ["groups"]')
    gateway = lab.gateway(block + server_block("s", server.url, MODERN), orgs=ORGS)
    allow(gateway, "optics", "*")
    url = f"{gateway.url}/mcp"
    challenge = gateway.http.post("/mcp", json={}).headers["www-authenticate"]
    assert challenge == f'Bearer resource_metadata="{gateway.url}{METADATA}", scope="groups"'
    assert gateway.http.get(METADATA).json()["resource"] == url
    reload(gateway, "scopes =", f'resource_url = "{url}"\nscopes =')
    provider.account("agent-user", groups=["physics"])

    def browse(start):
        with client(gateway.url) as browser:
            browser.get(provider.authorize(browser.get(start).headers["location"], "agent-user"))

    async def tools():
        async with asyncio.TaskGroup() as browsers:

            async def open_url(start):
                browsers.create_task(asyncio.to_thread(browse, start))

            auth = BrowserAuth("test", open_url=open_url)
            async with (
                httpx2.AsyncClient(auth=auth, trust_env=False, timeout=60) as http,
                Client(streamable_http_client(url, http_client=http)) as session,
            ):
                return [tool.name for tool in (await session.list_tools()).tools]

    assert asyncio.run(tools()) == ["s.t"]
    (key,) = gateway.admin.get("/admin/keys").json()["keys"]
    assert (key["owner"], key["team"]) == ("agent-user", "optics")
