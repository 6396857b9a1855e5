"""Where an answer's texts are. What could spell a text out in another form is removed."""

from typing import Any

from fairgate.guard.slots import Slot
from fairgate.translate.seals import is_carried
from fairgate.wire.json import Object

# Log probabilities name every token, and vLLM's other extras are token ids or second copies.
_REMOVED = frozenset(
    (
        *("logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids", "prompt_text", "audio"),
        *("routed_experts", "input_messages", "output_messages", "kv_transfer_params"),
        *("segments", "words"),  # of a transcript
    )
)
# The engine's own words, and what only the provider that sealed it can open.
_NOT_TEXT = frozenset(
    (
        *("id", "call_id", "item_id", "tool_use_id", "type", "object", "role", "model", "status"),
        *("finish_reason", "stop_reason", "system_fingerprint", "service_tier", "usage"),
        *("signature", "thought_signature", "encrypted_content", "obfuscation"),
    )
)
# A response repeats these from its request.
_ECHOED = frozenset(
    (
        *("instructions", "tools", "tool_choice", "text", "reasoning", "truncation", "metadata"),
        *("user", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"),
    )
)
_ARGUMENTS = ("input", "arguments", "action", "operation")


def slots_of(node: Object) -> list[Slot]:
    slots: list[Slot] = []
    _walk(node, slots)
    return slots


def _walk(node: Any, slots: list[Slot]) -> None:
    is_object = type(node) is dict
    if is_object and node.get("type") == "redacted_thinking":
        return
    echoed = _ECHOED if is_object and node.get("object") == "response" else ()
    for key, value in node.items() if is_object else enumerate(node):
        if not value or key in _NOT_TEXT or key in echoed or is_carried(key, value):
            continue
        if key in _REMOVED:
            node[key] = [] if key == "logprobs" and type(value) is list else None
        elif type(value) is str or key in _ARGUMENTS:
            slots.append(Slot(node, key))
        elif type(value) in (dict, list):
            _walk(value, slots)
