"""Keeps the start of a prompt the same from one turn to the next, so that caches hit."""

from fairgate.wire.json import Object, as_text, is_plain_text

# Claude Code opens its system prompt with this line, and it can differ on every request.
_BILLING_LINE = "x-anthropic-billing-header"
_MARKERS = frozenset(("cache_control",))
# In the order in which an engine reads them.
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt")


def with_stable_prefix(fields: Object) -> Object:
    """Returns the request with its prompt first, less what only Anthropic's servers read."""
    if "system" in fields:
        _drop_billing_line(fields, "system")
        _drop_cache_markers(fields["system"])
    messages = fields.get("messages")
    first = messages[0] if isinstance(messages, list) and messages else None
    if isinstance(first, dict) and first.get("role") == "system":
        _drop_billing_line(first, "content")
    if "tools" in fields:
        _drop_cache_markers(fields["tools"])
    _drop_cache_markers(messages)
    return with_prompt_first(fields)


def with_prompt_first(fields: Object) -> Object:
    return {name: fields[name] for name in _PROMPT_FIELDS if name in fields} | fields


def may_be_unstable(body: bytes) -> bool:
    """Tests an encoded request quickly for what `with_stable_prefix` removes."""
    return b'"cache_control"' in body or _BILLING_LINE.encode() in body


def _drop_billing_line(holder: Object, name: str) -> None:
    content = holder.get(name)
    if isinstance(content, list) and content and isinstance(content[0], dict):
        if (text := _without_billing_line(content[0].get("text"))) is not None:
            content[0]["text"] = text
            if not text:
                holder[name] = content[1:] or ""
    elif (text := _without_billing_line(content)) is not None:
        holder[name] = text


def _without_billing_line(value: object) -> str | None:
    """Returns the rest of a text that opens with the line, and None for anything else."""
    text = as_text(value)
    if text is None or not text.startswith(_BILLING_LINE):
        return None
    return text.partition("\n")[2].lstrip("\n")


def _drop_cache_markers(blocks: object) -> None:
    # Agents move the markers along with each turn.
    if type(blocks) is list and not is_plain_text(blocks, _MARKERS):
        for block in blocks:
            if type(block) is dict:
                block.pop("cache_control", None)
                if type(content := block.get("content")) is list:
                    _drop_cache_markers(content)
