"""The bytes that vLLM 0.32 answers with, field for field."""

import msgspec

MODEL = "meta-llama/Llama-3.3-70B-Instruct"
CREATED = 1_798_177_148
FINGERPRINT = "vllm-0.32.0-a44c0adf"
PROMPT_TOKENS = 33
SLOWLY = "Go slowly."  # the prompt of a stream that takes a step for each token
TOKENS = (" The", " queue", " is", " empty", ",", " so", " the", " café", " opens", ".\n")

MODELS = msgspec.json.encode(
    {
        "object": "list",
        "data": [
            {
                "id": MODEL,
                "object": "model",
                "created": CREATED,
                "owned_by": "vllm",
                "root": MODEL,
                "parent": None,
                "max_model_len": 131_072,
                "permission": [],
            }
        ],
    }
)


def receipt(messages, tools):
    """The text of a whole answer. It tells the client that nothing was lost on the way in."""
    return f"Hello! I read {messages} messages and {tools} tools."


def tokens(count):
    return [TOKENS[index % len(TOKENS)] for index in range(count)]


def error(status, message):
    detail = {"message": message, "type": "BadRequestError", "param": None, "code": status}
    return msgspec.json.encode({"error": detail})


def completion(serial, text):
    message = {"role": "assistant", "content": text}
    message |= _nulls("refusal annotations audio function_call reasoning")
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}
    choice |= _nulls("stop_reason token_ids routed_experts")
    cached = {"cached_tokens": 0, "created_cache_tokens": 0, "multimodal_tokens": None}
    details = {"prompt_tokens_details": cached, "completion_tokens_details": None}
    return msgspec.json.encode(
        {
            **_envelope(serial, "chat.completion"),
            "choices": [choice],
            "service_tier": None,
            "system_fingerprint": FINGERPRINT,
            "usage": _usage(len(text.split())) | details,
            **_nulls("prompt_logprobs prompt_token_ids prompt_text"),
            **_nulls("kv_transfer_params ec_transfer_params metrics"),
        }
    )


def events(serial, texts, reason, options):
    """The events of a stream: the role, each token, the usage if asked for, and the end."""
    envelope, count = _envelope(serial, "chat.completion.chunk"), len(texts)
    for generated, (choice, extras) in enumerate(_choices(texts, reason)):
        event = envelope | {"choices": [choice]}
        if options.include_usage and options.continuous_usage_stats:
            event["usage"] = _usage(generated) | {"completion_tokens_details": None}
        if generated == count and not options.include_usage:
            event["system_fingerprint"] = FINGERPRINT
        yield _frame(event | extras)
    if options.include_usage:
        cached = {"cached_tokens": 0, "created_cache_tokens": 0}
        usage = _usage(count) | {"prompt_tokens_details": cached}
        yield _frame(envelope | {"choices": [], "usage": usage, "system_fingerprint": FINGERPRINT})
    yield b"data: [DONE]\n\n"


def _choices(texts, reason):
    yield _choice({"role": "assistant", "content": ""}), _nulls("prompt_token_ids prompt_text")
    *body, last = texts
    for token in body:
        yield _choice({"content": token}) | {"token_ids": None}, {}
    yield _choice({"content": last}, reason) | _nulls("stop_reason token_ids"), {}


def _choice(delta, finish_reason=None):
    return {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}


def _envelope(serial, kind):
    return {"id": f"chatcmpl-{serial:016x}", "object": kind, "created": CREATED, "model": MODEL}


def _usage(generated):
    return {
        "prompt_tokens": PROMPT_TOKENS,
        "total_tokens": PROMPT_TOKENS + generated,
        "completion_tokens": generated,
    }


def _nulls(names):
    return dict.fromkeys(names.split())


def _frame(event):
    return b"data: " + msgspec.json.encode(event) + b"\n\n"
