"""The official conformance suite, through the gateway to a server on the SDK."""

import contextlib
import json
import re
import socket
import socketserver
import subprocess
import threading
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tests.support.node import conformance_command
from tests.support.tool_servers import LEGACY, MODERN, Agent, SdkServer, allow, server_block
from tests.support.waiting import until

PAGE = Path(__file__).parents[4] / "docs" / "mcp.md"


class Adapter(socketserver.StreamRequestHandler):
    """The suite can send no key, and calls its tools by fixed names. So this adds the key, and
    the server's name to those. All other bytes pass as they are."""

    def handle(self):
        head = b"".join(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n"))
        length = re.search(rb"(?im)^content-length: *(\d+)", head)
        body = self.rfile.read(int(length[1]) if length else 0)
        body = re.sub(rb'("name": ?")test_', rb"\1s.test_", body)
        head = re.sub(rb"(?im)^(mcp-name: *)test_", rb"\1s.test_", head)
        head = re.sub(rb"(?im)^(content-length|connection):.*\n", b"", head)
        ours = b"authorization: Bearer %b\r\nconnection: close\r\ncontent-length: %d\r\n\r\n"
        address = ("127.0.0.1", self.server.gateway.port)
        with contextlib.suppress(OSError), socket.create_connection(address) as gateway:
            gateway.sendall(head + ours % (self.server.gateway.key().encode(), len(body)) + body)
            for line in gateway.makefile("rb"):
                self.wfile.write(re.sub(rb'"s\.(test_|json_schema)', rb'  "\1', line))


@pytest.fixture(scope="module")
def url(module_lab):
    server = module_lab.own(SdkServer(module_lab.path("sdk.log")))
    gateway = module_lab.gateway(server_block("s", server.url))
    allow(gateway, "a1", "*")
    until(Agent(gateway.url, gateway.key()).tools)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Adapter) as adapter:
        adapter.gateway, adapter.daemon_threads = gateway, True
        threading.Thread(target=adapter.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{adapter.server_address[1]}/mcp"
        adapter.shutdown()
    assert "Traceback" not in gateway.output()


def test_exactly_what_the_manual_lists_fails(url, tmp_path):
    for revision in (MODERN, LEGACY):
        options = ["--url", url, "--suite", "all", "--spec-version", revision, "-o", tmp_path]
        subprocess.run([*conformance_command(), "server", *options], env={}, capture_output=True)
    checks = [each for f in tmp_path.glob("*/checks.json") for each in json.loads(f.read_text())]
    failed = {check["id"] for check in checks if check["status"] in ("FAILURE", "WARNING")}
    page = PAGE.read_text(encoding="utf-8").partition("## Conformance")[2].partition("\n## ")[0]
    expected = re.findall(r"`([^`]+)`", "".join(re.findall(r"(?m)^\| (`.*?) \|", page)))
    assert {name for name in failed if not any(fnmatch(name, each) for each in expected)} == set()
    assert [each for each in expected if not any(fnmatch(name, each) for name in failed)] == []
    passed = sum(check["status"] == "SUCCESS" for check in checks)
    assert passed == int(re.search(r"(\d+) checks pass", page)[1])
