"""The fake OpenAI's `/v1/responses`."""

import functools

from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import TypeAdapter

from tests.support.providers import base
from tests.support.providers.base import dumps, sse, streamed, thirds, whole
from tests.support.providers.shapes import require

_COUNTS = {
    "input_tokens": 100,
    "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 10},
    "output_tokens": 20,
    "output_tokens_details": {"reasoning_tokens": base.REASONING_TOKENS},
    "total_tokens": 120,
}


@functools.cache
def event_type():
    return TypeAdapter(ResponseStreamEvent)


def responses(fake, body):
    # Only the top level: the SDK's item types demand more than the API does.
    unknown = set(body) - {"stream", "client_metadata", *ResponseCreateParamsBase.__annotations__}
    require(not unknown, f"Unknown parameter: {sorted(unknown)}")
    items = body["input"] if isinstance(body["input"], list) else []
    for item in items:
        if item.get("type") == "reasoning":
            own = item.get("encrypted_content") == fake.sign("reasoning")
            require(own, "The encrypted content could not be verified.")
        require(len(item.get("call_id", "")) <= 64, "A call id is too long.")
    names = [tool["name"] for tool in body.get("tools", ()) if tool["type"] == "function"]
    answered = any(item.get("type") == "function_call_output" for item in items)
    response = {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": body["model"],
        "status": "completed",
        "output": [*_output(fake, fake.plan_calls(names, answered=answered))],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": _COUNTS,
    }
    response |= {"service_tier": fake.tier} if fake.tier else {}
    Response.model_validate(response)
    if not body.get("stream"):
        return whole(response)
    events = [
        {"type": f"response.{name}", "sequence_number": n, **members}
        for n, (name, members) in enumerate(_events(response))
    ]
    for event in events:
        event_type().validate_python(event)
    return streamed(sse(event, named=True) for event in events)


def _output(fake, calls):
    if calls:
        summary = [{"type": "summary_text", "text": base.THOUGHT}]
        state = fake.sign("reasoning")
        yield {"id": "rs_1", "type": "reasoning", "summary": summary, "encrypted_content": state}
    part = {"type": "output_text", "text": base.PREAMBLE if calls else fake.text, "annotations": []}
    yield {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "status": "completed",
        "content": [part],
    }
    for n, (name, arguments) in enumerate(calls):
        call = {"call_id": f"call_{n}", "name": name, "arguments": dumps(arguments)}
        yield {"id": f"fc_{n}", "type": "function_call", "status": "completed", **call}


def _events(response):
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        at = {"item_id": item["id"], "output_index": index}
        empty = {name: type(item[name])() for name in ("content", "arguments") if name in item}
        yield "output_item.added", {"output_index": index, "item": item | empty}
        for part in item.get("content", ()):
            at |= {"content_index": 0}
            yield "content_part.added", at | {"part": part | {"text": ""}}
            for text in thirds(part["text"]):
                yield "output_text.delta", at | {"delta": text, "logprobs": []}
            yield "output_text.done", at | {"text": part["text"], "logprobs": []}
            yield "content_part.done", at | {"part": part}
        if "arguments" in item:
            for text in thirds(item["arguments"]):
                yield "function_call_arguments.delta", at | {"delta": text}
            yield "function_call_arguments.done", at | {"arguments": item["arguments"]}
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": response}
