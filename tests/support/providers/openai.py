"""OpenAI: chat, Responses, completions and embeddings."""

import base64
import re
import struct

from openai.types import Completion, CreateEmbeddingResponse, EmbeddingCreateParams
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from fairgate.wire.usage import Usage
from tests.support.providers import base
from tests.support.providers.base import dumps, sse, streamed, thirds, whole
from tests.support.providers.openai_responses import responses
from tests.support.providers.shapes import Refusal, check, require

_COUNTS = {
    "prompt_tokens": 100,
    "completion_tokens": 20,
    "total_tokens": 120,
    "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 10},
    "completion_tokens_details": {"reasoning_tokens": base.REASONING_TOKENS},
}


class FakeOpenAI(base.Fake):
    kind = "openai"
    usage = Usage(100, 20, 60, 10)
    reasoning_field = None  # set it to play a server that shows its reasoning in chat

    def authenticate(self, headers):
        require(headers.get("authorization") == f"Bearer {self.key}", "Incorrect API key", 401)

    def error(self, status, message, wait=None, code=None):
        kind = "invalid_request_error" if status < 500 else "server_error"
        reply = whole(
            {"error": {"message": message, "type": kind, "param": None, "code": code}}, status
        )
        reply.headers |= {"retry-after-ms": str(round(wait * 1000))} if wait else {}
        return reply

    def overflow(self):
        message = (
            f"This model's maximum context length is {base.WINDOW} tokens. "
            f"However, your messages resulted in {base.TOO_MANY} tokens."
        )
        return self.error(400, message, code="context_length_exceeded")

    def stream_error(self):
        return sse({"type": "error", "error": {"message": "It broke.", "type": "server_error"}})

    def get(self, path):
        require(path == "/v1/models", "Unknown URL", 404)
        model = {"id": "m", "object": "model", "created": 1, "owned_by": "openai"}
        return whole({"object": "list", "data": [model]})

    def post(self, path, headers, body):
        match path:
            case "/v1/chat/completions":
                return self._chat(body)
            case "/v1/responses":
                return responses(self, body)
            case "/v1/completions":
                return self._completions(body)
            case "/v1/embeddings":
                return self._embeddings(body)
        raise Refusal("Unknown URL", 404)

    def _chat(self, body):
        stream = body.pop("stream", False)
        for message in body.get("messages", ()):
            message.pop(self.reasoning_field, None)
            # OpenAI takes back the nulls and annotations of its own answers.
            for name in [name for name, value in message.items() if value in (None, [])]:
                del message[name]
        check(body, CompletionCreateParamsBase)
        require(stream or "stream_options" not in body, "'stream_options' needs 'stream'")
        require("max_tokens" not in body, "Use 'max_completion_tokens' instead of 'max_tokens'.")
        names = [tool["function"]["name"] for tool in body.get("tools", ())]
        require(all(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII) for name in names), "Invalid name")
        require(
            names or not {"tools", "tool_choice", "parallel_tool_calls"} & set(body), "No tools"
        )
        _check_calls(body["messages"])
        answered = any(message["role"] == "tool" for message in body["messages"])
        calls = [
            {
                "id": f"call_{n}",
                "type": "function",
                "function": {"name": name, "arguments": dumps(args)},
            }
            for n, (name, args) in enumerate(self.plan_calls(names, answered=answered))
        ]
        message = {"role": "assistant", "content": base.PREAMBLE if calls else self.text}
        message |= {self.reasoning_field: base.THOUGHT} if self.reasoning_field and calls else {}
        head = {"id": "chatcmpl-1", "created": 1, "model": body["model"]}
        ending = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
        head |= {"service_tier": self.tier} if self.tier else {}
        counts = _COUNTS | self.reports
        if not stream:
            choice = ending | {"message": message | ({"tool_calls": calls} if calls else {})}
            answer = head | {"object": "chat.completion", "choices": [choice], "usage": counts}
            ChatCompletion.model_validate(answer)
            return whole(answer)
        head |= {"object": "chat.completion.chunk", "obfuscation": "x"}
        choices = [{"index": 0, "delta": delta} for delta in self._deltas(message, calls)]
        chunks = [head | {"choices": [choice]} for choice in (*choices, ending | {"delta": {}})]
        for each in chunks:
            ChatCompletionChunk.model_validate(each)
        return _stream(chunks, body, counts)

    def _deltas(self, message, calls):
        yield {"role": "assistant", "content": ""}
        for name in (self.reasoning_field, "content"):
            yield from ({name: text} for text in thirds(message.get(name, "")))
        for index, call in enumerate(calls):
            opening = call | {"function": call["function"] | {"arguments": ""}}
            yield {"tool_calls": [{"index": index, **opening}]}
            for text in thirds(call["function"]["arguments"]):
                yield {"tool_calls": [{"index": index, "function": {"arguments": text}}]}

    def _completions(self, body):
        choice = {"index": 0, "text": self.text, "finish_reason": "stop"}
        answer = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": body["model"]}
        answer["choices"] = [choice]
        Completion.model_validate(answer)
        return _stream([answer], body) if body.get("stream") else whole(answer | {"usage": _COUNTS})

    def _embeddings(self, body):
        check(body, EmbeddingCreateParams)
        count = 1 if isinstance(body["input"], str) else len(body["input"])
        data = [{"object": "embedding", "index": n, "embedding": base.VECTOR} for n in range(count)]
        usage = {"prompt_tokens": 100, "total_tokens": 100}
        answer = {"object": "list", "model": body["model"], "data": data, "usage": usage}
        CreateEmbeddingResponse.model_validate(answer)
        for item in data if body.get("encoding_format") == "base64" else ():
            item["embedding"] = base64.b64encode(struct.pack("<3f", *base.VECTOR)).decode()
        return whole(answer)


def _stream(chunks, body, counts=_COUNTS):
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append(chunks[0] | {"choices": [], "usage": counts})
    return streamed([*map(sse, chunks), b"data: [DONE]\n\n"])


def _check_calls(messages):
    waiting = set()
    for message in messages:
        if message["role"] == "tool":
            require(message["tool_call_id"] in waiting, "A tool message must answer a tool call.")
            waiting.remove(message["tool_call_id"])
        else:
            require(not waiting, "'tool_calls' must be followed by tool messages.")
            waiting = {call["id"] for call in message.get("tool_calls", ())}
            require(all(len(call_id) <= 40 for call_id in waiting), "A tool call id is too long.")
    require(not waiting, "'tool_calls' must be followed by tool messages.")
