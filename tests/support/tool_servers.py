"""Tool servers, and a plain HTTP client of `/mcp`."""

import itertools
import json
import sys
from pathlib import Path

from tests.support.processes import Process, bearer, client
from tests.support.scripted import ScriptedUpstream, chunk, http_answer

MODERN, LEGACY = "2026-07-28", "2025-11-25"
REVISIONS = (MODERN, LEGACY, "2025-06-18", "2025-03-26")


class SdkServer(Process):
    def __init__(self, log):
        super().__init__([sys.executable, Path(__file__).with_name("tool_servers_sdk.py")], log)

    @property
    def url(self):
        return f"{self.wait_for_url()}/mcp"


def server_block(name, url, protocol=None, settings=""):
    stated = f'protocol = "{protocol}"' if protocol else ""
    return f'\nmcp_server "{name}" {{\nurl = "{url}"\n{stated}\n{settings}\n}}\n'


def listed(name, **members):
    return {"name": name, "inputSchema": {"type": "object"}, **members}


def answer(request, result=None, status=200, headers=b"", **members):
    body = {"jsonrpc": "2.0", "id": request.get("id"), **(members or {"result": result})}
    kind = b"content-type: application/json\r\n"
    return http_answer(status, json.dumps(body).encode(), kind + headers)


def event(message):
    return chunk(b"data: %b\n\n" % json.dumps({"jsonrpc": "2.0", **message}).encode())


class Puppet(ScriptedUpstream):
    """A small tool server. `on[method]` replaces its behaviour: given the request and the socket,
    it returns the bytes to send."""

    def __init__(self, tls=None):
        self.sessions = set()
        super().__init__(tls)

    def reset(self):
        super().reset()
        self.default = self._serve_message
        self.tools = [listed("t")]
        self.on = {}
        self.expired_status = 404

    def requests(self, method):
        return [seen for seen in self.seen if seen.body and seen.json().get("method") == method]

    def _serve_message(self, connection):
        seen = next(s for s in self.seen[::-1] if self.open.get(s.connection) is connection)
        request, session = json.loads(seen.body or "{}"), seen.headers.get("mcp-session-id")
        if session and session not in self.sessions:
            error = {"code": -32000, "message": "No such session"}
            return connection.sendall(answer(request, None, self.expired_status, error=error))
        handler = self.on.get(request.get("method"), self._behave)
        connection.sendall(handler(request, connection))

    def _behave(self, request, connection):
        if "id" not in request or "method" not in request:
            return http_answer(202, b"")
        if request["method"] == "initialize":
            self.sessions.add(session := f"session-{request['id']}")
            agreed = {"protocolVersion": request["params"]["protocolVersion"]}
            return answer(request, agreed, headers=f"mcp-session-id: {session}\r\n".encode())
        results = {"tools/list": {"tools": self.tools}, "tools/call": {"content": []}}
        return answer(request, results.get(request["method"], {}))


class Agent:
    """Speaks one revision, and shows the HTTP that an SDK would hide."""

    _ids = itertools.count(1)

    def __init__(self, url, key, version=MODERN):
        self.version = version
        accept = {"accept": "application/json, text/event-stream"}
        self.http = client(url, headers=bearer(key) | accept)

    def compose(self, method, params=None, meta=None):
        params, meta = dict(params or {}), dict(meta or {})
        headers = {"mcp-protocol-version": self.version}
        if self.version == MODERN:
            meta["io.modelcontextprotocol/protocolVersion"] = MODERN
            meta.setdefault("io.modelcontextprotocol/clientCapabilities", {})
            headers["mcp-method"] = method
            headers |= {"mcp-name": params["name"]} if "name" in params else {}
        params |= {"_meta": meta} if meta else {}
        return {
            "jsonrpc": "2.0",
            "id": next(self._ids),
            "method": method,
            "params": params,
        }, headers

    def post(self, method, params=None, headers=None, meta=None):
        body, own = self.compose(method, params, meta)
        return self.http.post("/mcp", json=body, headers=own | (headers or {}))

    def call(self, name, arguments=None, **options):
        return self.post("tools/call", {"name": name, "arguments": arguments or {}}, **options)

    def result(self, name, arguments=None, **options):
        body = messages(self.call(name, arguments, **options))[-1]
        assert "result" in body, body
        return body["result"]

    def tools(self):
        return {tool["name"]: tool for tool in self.post("tools/list").json()["result"]["tools"]}


def messages(response):
    if "event-stream" not in response.headers["content-type"]:
        return [response.json()]
    lines = response.text.split("\n")
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


def allow(gateway, team, *patterns):
    response = gateway.admin.put(f"/admin/teams/{team}/tools", json={"tools": patterns})
    assert response.status_code == 200, response.text


def trail(gateway, response=None, **filters):
    """The tool entries of the audit log, or those of one response, oldest first."""
    filters |= {"request_id": response.headers["x-request-id"]} if response else {}
    params = {"kind": "tool", "order": "desc", "limit": 200, **filters}
    entries = gateway.admin.get("/admin/audit", params=params).json()[::-1]
    # The route takes any part of a target.
    return [each for each in entries if each["target"] == filters.get("target", each["target"])]


def story(gateway, response):
    """Each entry's action, or its outcome or reason if it has one."""
    entries = trail(gateway, response)
    return [e["detail"].get("outcome") or e["detail"].get("reason") or e["action"] for e in entries]
