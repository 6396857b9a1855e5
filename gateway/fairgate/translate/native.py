"""A model's rules for requests that pass through, and what must not reach a shared account."""

from fairgate.translate.nodes import untranslatable
from fairgate.translate.providers.base import MIN_BUDGET, Target
from fairgate.wire.errors import ApiError
from fairgate.wire.json import Object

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
    elif api == "chat" and hosted and target.kind == "openai":
        _rename(fields, "max_tokens", "max_completion_tokens")  # its reasoning models insist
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
