"""Signed state in traffic that is not translated: marked on the way out, checked on the way in.

A model's rules for requests that pass through, and what must not reach a shared account.
"""

from fairgate.wire.errors import ApiError
from fairgate.wire.json import Object, encode
from fairgate.wire.readers import Event
from fairgate.wire.translate.events import MISSHAPEN, as_event, as_members, as_plain
from fairgate.wire.translate.nodes import untranslatable
from fairgate.wire.translate.providers.anthropic import can_think
from fairgate.wire.translate.providers.base import MIN_BUDGET, Target
from fairgate.wire.translate.seals import (
    ID_MARK,
    MARK,
    REDACTED,
    SIGNATURE,
    UNSIGNED,
    Seal,
    digest,
    read_seal,
    split_id,
)

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_REASONING = ("reasoning", "reasoning_effort", "thinking")
_NESTING = ("content", "output", "source", "file", "image_url", "environment", "tools")
_STORED = ("file_id", "file_ids", "container_id", "vector_store_ids", "skills")


def clamp(fields: Object, limit: int) -> None:
    """Lowers the token limits that are given. One that is malformed is left to be refused."""
    for name in _LIMITS:
        if type(asked := fields.get(name)) is int and asked > limit:
            fields[name] = limit
            _fit_thinking(fields, limit)


def _fit_thinking(fields: Object, limit: int) -> None:
    """Anthropic refuses a budget that leaves no room for the answer."""
    thinking = fields.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    if isinstance(thinking, dict) and type(budget) is int and budget >= limit:
        thinking["budget_tokens"] = max(limit // 2, MIN_BUDGET)
        if limit <= MIN_BUDGET:
            drop_thinking(fields)


def drop_thinking(fields: Object) -> None:
    """With its edits, since Anthropic refuses to clear thinking that is not switched on."""
    management = fields.get("context_management")
    if fields.pop("thinking", None) and isinstance(management, dict):
        edits = management.get("edits")
        management["edits"] = [
            edit
            for edit in (edits if isinstance(edits, list) else ())
            if isinstance(edit, dict) and not str(edit.get("type")).startswith("clear_thinking")
        ]


def apply_rules(api: str, fields: Object, target: Target, *, hosted: bool) -> list[str]:
    """Changes `fields`, and returns the names of those that it dropped."""
    if target.max_tokens:
        clamp(fields, target.max_tokens)
    if api == "chat" and "max_completion_tokens" in target.drop:
        _rename(fields, "max_completion_tokens", "max_tokens")
    elif api == "chat" and hosted and target.provider.refuses_max_tokens_if_hosted:
        _rename(fields, "max_tokens", "max_completion_tokens")
    names = target.drop.union(_REASONING) if "reasoning" in target.drop else target.drop
    dropped = [name for name in fields if name in names]
    if "thinking" in names:
        drop_thinking(fields)
    config = fields.get("output_config")
    if "reasoning" in names and isinstance(config, dict) and config.pop("effort", None):
        dropped.append("output_config.effort")
    for name in dropped:
        fields.pop(name, None)
    return dropped


def _rename(fields: Object, old: str, new: str) -> None:
    if (value := fields.pop(old, None)) is not None and fields.get(new) is None:
        fields[new] = value


def refuse_stored(fields: Object) -> None:
    """Every tenant uses one account at the provider, so none may name what is kept there."""
    if fields.get("mcp_servers"):
        raise untranslatable("mcp_servers", "'mcp_servers'")
    if fields.get("container"):
        raise _stored("container")
    for name in ("system", "messages", "input", "tools"):
        _search(fields.get(name), name)
    items = fields.get("input")
    for item in items if isinstance(items, list) else ():
        # An item with nothing but an id is a reference too.
        is_bare = isinstance(item, dict) and item.get("id") and "role" not in item
        if is_bare and item.get("type") in (None, "item_reference"):
            raise _stored("input")


def _search(node: object, field: str) -> None:
    if type(node) is list:
        for item in node:
            _search(item, field)
    elif type(node) is dict:
        audio = node.get("audio")
        if any(map(node.get, _STORED)) or (isinstance(audio, dict) and audio.get("id")):
            raise _stored(field)
        for name in _NESTING:
            if name in node:
                _search(node[name], field)


def _stored(param: str) -> ApiError:
    message = (
        f"'{param}' names something that is stored at the provider, whose account is shared. "
        "Send the content itself."
    )
    return ApiError(400, "unsupported_parameter", message, param=param)


# By the type of a block, delta or item: the member that holds its state.
_STATE = {
    "thinking": "signature",
    "signature_delta": "signature",
    "redacted_thinking": "data",
    "reasoning": "encrypted_content",
}
_HOLDERS = ("content_block", "delta", "item", "content", "output")
_SIGNS = (b'"signature"', b'"redacted_thinking"', b'"reasoning"')
_AS_IT_WAS = "item"  # the value of the seal on reasoning that came without state


def has_marks(body: bytes) -> bool:
    """A quick test of an encoded request: without a mark, `unmarked` would change nothing."""
    return b'"' + MARK.encode() in body or ID_MARK.encode() in body


def marked_answer(answer: Object, issuer: str) -> Object:
    try:
        return as_members(plain) if (plain := _marked(answer, issuer)) else answer
    except MISSHAPEN:
        return answer


def marked_event(event: Event, issuer: str) -> Event:
    """Relies on a signature's coming in one delta, as the vendor's SDK does."""
    try:
        return as_event(plain) if (plain := _marked(event[1], issuer)) else event
    except MISSHAPEN:
        return event


def _marked(members: Object, issuer: str) -> Object | None:
    encoded = encode(members)
    if not any(sign in encoded for sign in _SIGNS) or "choices" in members:
        return None
    plain = as_plain(members)
    response = plain.get("response")
    for name in _HOLDERS:
        held = (response if isinstance(response, dict) else plain).get(name)
        for node in _objects(held if isinstance(held, list) else [held]):
            member = _STATE.get(str(node.get("type")), "")
            if isinstance(value := node.get(member), str) and value:
                kind = REDACTED if member == "data" else SIGNATURE
                node[member] = str(Seal(digest(issuer), kind, value))
            elif member == "encrypted_content":
                # OpenAI would look for this item in its store, and fail.
                node[member] = str(Seal(digest(issuer), UNSIGNED, _AS_IT_WAS))
    return plain


def unmarked(api: str, fields: Object, issuer: str) -> Object:
    """A copy with this issuer's state as it was issued, and without any other's.

    State without a mark did not come through the gateway, and stays.
    """
    name = "input" if api == "responses" else "messages"
    if not isinstance(fields.get(name), list):
        return fields
    fields, own = as_plain(fields), digest(issuer)
    if api == "responses":
        fields[name] = _own_items(fields[name], own)
    elif api == "chat":
        for message in _objects(fields[name]):
            _clean_chat(message)
    else:
        _clean_messages(fields, own)
    return fields


def _objects(items: object) -> list[Object]:
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _restore(node: object, own: str) -> bool:
    """Returns whether the block or item may stay."""
    if not isinstance(node, dict):
        return True
    member = _STATE.get(str(node.get("type")), "")
    if (seal := read_seal(node.get(member))) is None:
        return True
    if seal == Seal(own, UNSIGNED, _AS_IT_WAS):
        del node[member]
        return True
    node[member] = seal.value
    return seal.issuer == own and seal.kind in (SIGNATURE, REDACTED)


def _own_items(items: list[object], own: str) -> list[object]:
    kept = [item for item in items if _restore(item, own)]
    if len(kept) < len(items):
        # OpenAI refuses an item whose id it knows without the reasoning that came before it.
        for item in _objects(kept):
            if item.get("type") in ("message", "function_call", "custom_tool_call"):
                item.pop("id", None)
    return kept


def _clean_chat(message: Object) -> None:
    # No upstream that speaks this API issued any of it.
    details = _objects(message.get("reasoning_details"))
    if any(read_seal(detail.get("data")) for detail in details):
        del message["reasoning_details"]
        message.pop("reasoning_content", None)
    calls = [(call, "id") for call in _objects(message.get("tool_calls"))]
    for holder, name in ((message, "tool_call_id"), *calls):
        if isinstance(holder.get(name), str):
            holder[name] = split_id(holder[name])[0]


def _clean_messages(fields: Object, own: str) -> None:
    removed = False
    for message in _objects(fields["messages"]):
        if isinstance(content := message.get("content"), list):
            message["content"] = [block for block in content if _restore(block, own)]
            removed |= len(message["content"]) < len(content)
    if removed:
        messages = fields["messages"] = [
            m for m in _objects(fields["messages"]) if m.get("content")
        ]
        if not can_think(messages):
            drop_thinking(fields)
