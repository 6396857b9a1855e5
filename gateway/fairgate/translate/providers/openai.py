"""Requests to OpenAI's chat API, to servers that copy it, and to vLLM."""

from collections.abc import Iterator

from fairgate.translate.neutral import (
    Media,
    Prompt,
    Text,
    Thought,
    ToolCall,
    ToolResult,
    Turn,
    joined,
)
from fairgate.translate.providers import base
from fairgate.translate.providers.base import Request, Target, given
from fairgate.translate.seals import UNSIGNED
from fairgate.translate.turns import attachments
from fairgate.wire.json import Object, encode

_SHARED = ("temperature", "top_p", "stop", "seed", "presence_penalty", "frequency_penalty")
_OPENAI = (*_SHARED, "logit_bias", "user", "safety_identifier", "prompt_cache_key", "verbosity")
_VLLM = (*_SHARED, "logit_bias", "top_k")
_REASONING_FIELDS = ("reasoning", "reasoning_content")


def request(prompt: Prompt, target: Target, stream: bool) -> Request:
    vllm = target.kind == "vllm"
    messages = [message for turn in prompt.turns for message in _messages(turn, vllm)]
    body: Object = {"model": target.model}
    if prompt.tools:
        forced = prompt.forced and {"type": "function", "function": {"name": prompt.forced}}
        body |= given(
            tools=base.functions(prompt.tools, strict=True),
            tool_choice=forced or prompt.choice,
            parallel_tool_calls=prompt.parallel,
        )
    body["messages"] = messages
    body |= base.options(prompt, {name: name for name in (_VLLM if vllm else _OPENAI)})
    limit = "max_tokens" if "max_completion_tokens" in target.drop else "max_completion_tokens"
    effort = base.effort_of(prompt)
    if prompt.thinking is not None and not effort:
        prompt.dropped.append("thinking")
    body |= given(
        **{limit: prompt.max_tokens}, reasoning_effort=effort, response_format=_format(prompt)
    )
    if stream:
        usage = given(include_usage=True, continuous_usage_stats=vllm or None)
        body |= {"stream": True, "stream_options": usage}
    return Request("/v1/chat/completions", body)


def _format(prompt: Prompt) -> Object | None:
    if (form := prompt.format) is None:
        return None
    if form.schema is None:
        return {"type": "json_object"}
    if (strict := form.strict) is None:
        strict = form.schema.get("type") == "object" and _is_closed(form.schema)
    details = {"name": form.name, "schema": form.schema, "strict": strict}
    return {"type": "json_schema", "json_schema": details}


def _is_closed(schema: object) -> bool:
    """OpenAI enforces a schema only if its objects require all of their properties, and no more."""
    if isinstance(schema, list):
        return all(map(_is_closed, schema))
    if not isinstance(schema, dict):
        return True
    kinds = schema.get("type")
    if "object" in (kinds if isinstance(kinds, list) else [kinds]):
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            return False
        if schema.get("additionalProperties") is not False or len(required) < len(properties):
            return False
    return all(map(_is_closed, schema.values()))


def _messages(turn: Turn, vllm: bool) -> Iterator[Object]:
    if turn.role == "assistant":
        yield _assistant(turn, vllm)
        return
    for part in turn.parts:
        if isinstance(part, ToolResult):
            yield {"role": "tool", "tool_call_id": part.id, "content": part.report()}
    parts = attachments(turn)
    if any(isinstance(part, Media) for part in parts):
        yield {"role": turn.role, "content": [_part(part, vllm) for part in parts]}
    elif parts:
        # Not every server that copies this API takes a list.
        yield {"role": turn.role, "content": joined(parts)}


def _assistant(turn: Turn, vllm: bool) -> Object:
    calls = [
        {
            "id": part.id,
            "type": "function",
            "function": {"name": part.name, "arguments": encode(part.arguments).decode()},
        }
        for part in turn.parts
        if isinstance(part, ToolCall)
    ]
    message = {"role": "assistant", "content": joined(turn.parts) or (None if calls else "")}
    for part in turn.parts:
        if isinstance(part, Thought):
            # OpenAI has no such field, so a server gets back only the one that it used itself.
            name = part.seal.value if part.seal and part.seal.kind == UNSIGNED else None
            name = "reasoning" if vllm else name
            if name in _REASONING_FIELDS:
                message[name] = (message.get(name) or "") + part.text
    return message | given(tool_calls=calls)


def _part(part: Text | Media, vllm: bool) -> Object:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if part.kind == "image":
        return {"type": "image_url", "image_url": {"url": part.as_url()}}
    if part.kind == "audio":
        audio = {"data": part.data, "format": part.mime.removeprefix("audio/")}
        return {"type": "input_audio", "input_audio": audio}
    if part.url or vllm:
        raise base.refused(part)
    file = {"filename": part.name or "document.pdf", "file_data": part.as_url()}
    return {"type": "file", "file": file}
