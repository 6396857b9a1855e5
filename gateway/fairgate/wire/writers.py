"""Writing a client's stream: one writer per request frames events, keep-alives and the ending."""

from fairgate.wire.call import Call
from fairgate.wire.errors import OVERFLOW, ApiError
from fairgate.wire.json import Object, encode
from fairgate.wire.readers import Event
from fairgate.wire.sse import frame


class Writer:
    """The framing of chat and completions, which the other APIs vary."""

    def __init__(self, call: Call, request_id: str, created: int) -> None:
        self._call = call
        self._request_id = request_id
        self._created = created

    def event(self, event: Event) -> bytes:
        return frame(event[0], encode(event[1]))

    def keep_alive(self) -> bytes:
        # Safe in the OpenAI clients only because no event ever carries an `id:` line.
        return b": keep-alive\n\n"

    def end(self) -> bytes:
        return b"data: [DONE]\n\n"

    def error(self, error: ApiError) -> bytes:
        return frame(b"", error.body(self._request_id)) + self.end()

    def opening_for(self, error: ApiError) -> bytes:
        """Returns a stream's opening if this error must travel in a stream, or else nothing."""
        return b""


class MessagesWriter(Writer):
    """Frames a stream of Anthropic's Messages API."""

    def keep_alive(self) -> bytes:
        return frame(b"ping", b'{"type":"ping"}')

    def end(self) -> bytes:
        return b""

    def error(self, error: ApiError) -> bytes:
        return frame(b"error", error.body(self._request_id))


class ResponsesWriter(Writer):
    """Frames a stream of OpenAI's Responses API.

    Codex ignores comments, and the SDKs' helpers want `response.created` first. So a keep-alive is
    a data event, and the first one may have to open the response itself. Events are numbered here,
    since the upstream does not know of those that are added.
    """

    def __init__(self, call: Call, request_id: str, created: int) -> None:
        super().__init__(call, request_id, created)
        self._response: Object | None = None
        self._sequence = 0

    def event(self, event: Event) -> bytes:
        name, members = event
        if "response" in members:
            if self._response is None:
                self._response = members["response"]
            elif name == b"response.created":
                return b""
            elif "id" in self._response:
                members["response"]["id"] = self._response["id"]
        members["sequence_number"] = self._sequence
        self._sequence += 1
        return frame(name, encode(members))

    def _own(self, kind: str, **members: object) -> bytes:
        return self.event((kind.encode(), {"type": kind, **members}))

    def keep_alive(self) -> bytes:
        if self._response is not None:
            return self._own("keepalive")
        response = {
            "id": f"resp_{self._request_id}",
            "object": "response",
            "created_at": self._created,
            "model": self._call.model,
            "status": "in_progress",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }
        return self._own("response.created", response=response)

    def end(self) -> bytes:
        return b""

    def opening_for(self, error: ApiError) -> bytes:
        # Codex compacts only on `response.failed` with this code. A 400 ends its turn.
        return self.keep_alive() if error.code == OVERFLOW else b""

    def error(self, error: ApiError) -> bytes:
        # Agents wait for a terminal response event; the SDKs raise on an `error` member.
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        if error.code == OVERFLOW:
            code = OVERFLOW
        elif error.status == 400:
            code = "invalid_prompt"  # Codex would retry a server error
        failure = {"code": code, "message": error.message}
        failed = {**(self._response or {}), "status": "failed", "error": failure}
        return self._own("response.failed", response=failed) + self._own(
            "error", code=error.code, message=error.message, param=error.param, error=error.detail()
        )
