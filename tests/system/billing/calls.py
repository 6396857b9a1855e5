"""One call through any generating API, and what its client saw of it."""

import json
import time
from dataclasses import dataclass

import httpx

from tests.support.processes import bearer
from tests.support.wire import CHAT, MESSAGES, RESPONSES, STREAMING, body_for

COMPACT = "/v1/chat"
APIS = [*STREAMING, COMPACT]
_TOOL = {"name": "look_up", "parameters": {"type": "object", "properties": {}}}
TOOLS = {
    CHAT: [{"type": "function", "function": _TOOL}],
    MESSAGES: [{"name": _TOOL["name"], "input_schema": _TOOL["parameters"]}],
    RESPONSES: [{"type": "function", **_TOOL}],
}


def request_body(path, text, model, limit, stream):
    name = "max_output_tokens" if path.endswith("responses") else "max_tokens"
    fields = {name: limit, "stream": stream}
    return body_for(CHAT if path == COMPACT else path, text, model, **fields)


@dataclass(eq=False)
class Call:
    tag: str  # names it in the report, and ends its prompt
    tenant: str
    scene: str
    path: str
    body: dict
    leaves_after: int | None = None  # pieces of text
    pieces: int = 0
    outcome: str | None = None  # "finished", "failed" or "left"
    error: str = ""
    ended: float = 0.0

    @property
    def stream(self):
        return self.body["stream"]

    async def make(self, http, url, key):
        """Cancelling this is how a client times out."""
        headers = bearer(key) | {"x-fairgate-tags": self.tag}
        self.outcome = "left"
        try:
            async with http.stream("POST", url + self.path, json=self.body, headers=headers) as got:
                await self._read(got)
        except httpx.TransportError as error:
            self.outcome, self.error = "failed", repr(error)
        finally:
            self.ended = time.time()

    async def _read(self, response):
        if not (self.stream and response.is_success):
            await response.aread()
            self.error = "" if response.is_success else response.text
        else:
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line[6:])
                    self.pieces += bool(_text(event))
                    if "error" in event or event.get("type") in ("error", "response.failed"):
                        self.error = line
                if self.pieces == self.leaves_after:
                    return
        self.outcome = "failed" if self.error else "finished"


def _text(event):
    part = (event.get("choices") or [event])[0]
    delta = part.get("delta", part)
    return delta if isinstance(delta, str) else delta.get("content") or delta.get("text")
