"""`count_tokens` for upstreams without it. Claude Code would else count by running the model."""

from fairgate.wire.json import Object, encode
from fairgate.wire.usage import BYTES_PER_TOKEN

TOKENS_PER_TURN = 4
TOKENS_PER_IMAGE = 1600  # about the most that one costs
BYTES_PER_DOCUMENT_TOKEN = 40


def estimate_tokens(fields: Object) -> int:
    """Takes a Messages request of any shape."""
    messages = fields.get("messages")
    turns = len(messages) if isinstance(messages, list) else 0
    size = _size(fields.get("system")) + _size(messages)
    size += len(encode(tools)) if (tools := fields.get("tools")) else 0
    return max(1, -(-size // BYTES_PER_TOKEN) + turns * TOKENS_PER_TURN)


def _size(node: object) -> int:
    """In bytes of text, or what stands for as many tokens."""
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
