"""The guardrails sidecar on its own, as an operator would start it."""

import json
import re
import socket

import httpx

from tests.support.processes import FAIRGATE, Process, bearer, client, write_config

TOKEN = "sidecar-token"
_STANDALONE = 'sidecar "guardrails" {\nurls = ["http://127.0.0.1:1"]\ntoken_file = "token"\n}\n'


def _search(texts, guardrails, timeout=100, tenant="a"):
    texts = [{"text": each} if isinstance(each, str) else each for each in texts]
    return {"guardrails": guardrails, "texts": texts, "timeout": timeout, "tenant": tenant}


class Sidecar(Process):
    def __init__(self, folder, blocks, **options):
        self._folder = folder
        (folder / "token").write_text(TOKEN)
        command = [
            "sidecar",
            "guardrails",
            "-c",
            str(self.write(blocks)),
            "--listen",
            "127.0.0.1:0",
        ]
        super().__init__([*FAIRGATE, *command], folder / "sidecar.log", **options)
        self.url = httpx.URL(self.wait_for_url())
        self.http = client(self.url, headers=bearer(TOKEN))

    def write(self, blocks):
        return write_config(self._folder, _STANDALONE + blocks)

    def close(self):
        self.http.close()
        self.stop()

    def find(self, texts, guardrails, **options):
        return self.http.post("/v1/find", json=_search(texts, guardrails, **options))

    def searching(self, texts, guardrails):
        """The open connection of a call whose answer nobody reads."""
        body = json.dumps(_search(texts, guardrails))
        head = f"POST /v1/find HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {TOKEN}\r\n"
        connection = socket.create_connection((self.url.host, self.url.port))
        connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        return connection

    def searches(self, state):
        return float(
            re.search(rf'searches{{state="{state}"}} (.*)', self.http.get("/metrics").text)[1]
        )
