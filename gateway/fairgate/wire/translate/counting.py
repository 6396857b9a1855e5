"""Estimates `count_tokens` for upstreams that lack it.

Without an answer, Claude Code would count by running the model.
"""

from fairgate.wire.json import Object, encode
from fairgate.wire.usage import BYTES_PER_TOKEN

TOKENS_PER_TURN = 4
TOKENS_PER_IMAGE = 1600  # about the most that one costs
BYTES_PER_DOCUMENT_TOKEN = 40


def estimate_tokens(fields: Object) -> int:
    """Estimates the prompt tokens of a Messages request, whatever its shape."""
    messages = fields.get("messages")
    turns = len(messages) if isinstance(messages, list) else 0
    size = _size(fields.get("system")) + _size(messages)
    size += len(encode(tools)) if (tools := fields.get("tools")) else 0
    return max(1, -(-size // BYTES_PER_TOKEN) + turns * TOKENS_PER_TURN)


def _size(node: object) -> int:
    """The bytes of text in a node. Media count as text of as many tokens."""
    if isinstance(node, str):
        return len(node.encode())
    if isinstance(node, list):
        return sum(map(_size, node))
    if not isinstance(node, dict):
        return 0
    match node.get("type"):
        case "image":
            return TOKENS_PER_IMAGE * BYTES_PER_TOKEN
        case "base64":
            return _size(node.get("data")) * BYTES_PER_TOKEN // BYTES_PER_DOCUMENT_TOKEN
        case "redacted_thinking":
            return 0
        case "tool_use":
            return _size(node.get("name")) + len(encode(node.get("input")))
    return sum(_size(node.get(name)) for name in ("text", "thinking", "content", "source", "data"))
