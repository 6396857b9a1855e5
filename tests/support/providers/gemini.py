"""The Gemini API, with the rules of Gemini 3."""

import base64
import itertools
import re

from google.genai import types

from fairgate.wire.usage import Usage
from tests.support.providers import base
from tests.support.providers.base import dumps, refusing_invalid, sse, streamed, thirds, whole
from tests.support.providers.shapes import require

_STATUSES = {
    400: "INVALID_ARGUMENT",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}
_ROUTE = re.compile(
    r"/v1(?:beta)?/models/([^/:]+):(generateContent|streamGenerateContent\?alt=sse|batchEmbedContents)"
)
_FIELDS = {
    "contents": types.Content,
    "systemInstruction": types.Content,
    "tools": types.Tool,
    "toolConfig": types.ToolConfig,
    "generationConfig": types.GenerationConfig,
}
_COUNTS = {
    "promptTokenCount": 100,
    "cachedContentTokenCount": 60,
    "candidatesTokenCount": 20 - base.REASONING_TOKENS,
    "thoughtsTokenCount": base.REASONING_TOKENS,
    "totalTokenCount": 120,
}


class FakeGemini(base.Fake):
    kind = "gemini"
    usage = Usage(100, 20, 60)
    takes_placeholder = True  # switch it off to insist on the real signature

    def authenticate(self, headers):
        own = headers.get("x-goog-api-key") == self.key
        require(own, "API key not valid. Please pass a valid API key.")

    def error(self, status, message, wait=None):
        retry = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{wait}s"}
        detail = {"code": status, "message": message, "status": _STATUSES.get(status, "INTERNAL")}
        return whole({"error": detail | {"details": [retry] if wait else []}}, status)

    def overflow(self):
        allowed = f"the maximum number of tokens allowed ({base.WINDOW})."
        return self.error(400, f"The input token count ({base.TOO_MANY}) exceeds {allowed}")

    def stream_error(self):
        return b"data: %b\n\n" % self.error(503, "The model is overloaded.").body

    def get(self, path):
        require(path in ("/v1/models", "/v1beta/models"), "Not found", 404)
        return whole({"models": [{"name": "models/m"}]})

    def post(self, path, headers, body):
        require(route := _ROUTE.fullmatch(path), "Not found", 404)
        if route[2] == "batchEmbedContents":
            return _embeddings(route[1], body)
        for name, value in body.items():
            require(name in _FIELDS, f'Invalid JSON payload received. Unknown name "{name}"')
            with refusing_invalid():
                for item in value if isinstance(value, list) else [value]:
                    _FIELDS[name].model_validate_json(dumps(item))
        self._check(body["contents"])
        parts = self._parts(body)
        if route[2] == "generateContent":
            return whole(_answer(parts, last=True, reports=self.reports))
        pieces = [piece for part in parts for piece in _pieces(part)]
        chunks = [
            _answer([piece], last=piece is pieces[-1], reports=self.reports) for piece in pieces
        ]
        return streamed(sse(chunk).replace(b"\n", b"\r\n") for chunk in chunks)

    def _check(self, contents):
        roles = [content["role"] for content in contents]
        alternate = all(a != b for a, b in itertools.pairwise(roles))
        require(roles[:1] == ["user"] and alternate, "Roles must alternate between user and model")
        waiting = []
        for content in contents:
            require(parts := content["parts"], "contents.parts must not be empty")
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            answers = [(result.get("id"), result["name"]) for result in results]
            require(answers == waiting, "Function responses must match the function calls")
            calls = [part for part in parts if "functionCall" in part]
            waiting = [(c["functionCall"].get("id"), c["functionCall"]["name"]) for c in calls]
            signed = not calls or "thoughtSignature" in calls[0]
            require(signed, "Function call is missing a thought_signature in functionCall parts.")
            for part in parts:
                self._check_signature(part)

    def _check_signature(self, part):
        if (signature := part.get("thoughtSignature")) is None:
            return
        if self.takes_placeholder and signature == "skip_thought_signature_validator":
            return
        own = self.sign("call" if "functionCall" in part else "text")
        # The SDK writes bytes in the other alphabet, which protocol buffers allow.
        same = base64.urlsafe_b64decode(signature + "==") == base64.b64decode(own)
        require(same, "Corrupted thought signature.")

    def _parts(self, body):
        tools = [tool for each in body.get("tools", ()) for tool in each["functionDeclarations"]]
        names = [tool["name"] for tool in tools]
        valid = all(re.fullmatch(r"[A-Za-z_][\w.:-]{0,127}", name, re.ASCII) for name in names)
        require(valid, "Invalid function name.")
        answered = any("functionResponse" in p for each in body["contents"] for p in each["parts"])
        if not (calls := self.plan_calls(names, answered=answered)):
            return [{"text": self.text, "thoughtSignature": self.sign("text")}]
        parts = [{"functionCall": {"name": name, "args": args}} for name, args in calls]
        parts[0]["thoughtSignature"] = self.sign("call")
        shown = body.get("generationConfig", {}).get("thinkingConfig", {}).get("includeThoughts")
        thoughts = [{"text": base.THOUGHT, "thought": True}] if shown else []
        return [*thoughts, {"text": base.PREAMBLE}, *parts]


def _pieces(part):
    """In a stream, the signature of a text comes last, on an empty part."""
    if "text" not in part:
        return [part]
    marks = {"thought": True} if part.get("thought") else {}
    pieces = [{"text": text, **marks} for text in thirds(part["text"])]
    return [*pieces, part | {"text": ""}] if "thoughtSignature" in part else pieces


def _answer(parts, last, reports):
    candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
    answer = {
        "candidates": [candidate | ({"finishReason": "STOP"} if last else {})],
        "usageMetadata": _COUNTS | reports
        if last
        else {"promptTokenCount": 100, "totalTokenCount": 100},
    }
    types.GenerateContentResponse.model_validate_json(dumps(answer))
    return answer


def _embeddings(model, body):
    for request in body["requests"]:
        require(request.pop("model") == f"models/{model}", "The models must match.")
        with refusing_invalid():
            types.Content.model_validate(request.pop("content"))
            types.EmbedContentConfig.model_validate(request)
    answer = {
        "embeddings": [{"values": base.VECTOR} for _ in body["requests"]],
        "usageMetadata": {"promptTokenCount": 100},
    }
    types.EmbedContentResponse.model_validate(answer)
    return whole(answer)
