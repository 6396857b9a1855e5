"""Applies a model's `max_tokens` and `drop` to a request, and refuses ids of stored content."""

from fairgate.wire.errors import ApiError
from fairgate.wire.json import Object
from fairgate.wire.translate.neutral import Prompt
from fairgate.wire.translate.nodes import untranslatable
from fairgate.wire.translate.providers.base import MIN_BUDGET, Target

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
    """Lowers or drops a thinking budget that leaves no room to answer: Anthropic refuses it."""
    thinking = fields.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    if isinstance(thinking, dict) and type(budget) is int and budget >= limit:
        thinking["budget_tokens"] = max(limit // 2, MIN_BUDGET)
        if limit <= MIN_BUDGET:
            drop_thinking(fields)


def drop_thinking(fields: Object) -> None:
    """Removes `thinking` and the edits that clear it, which Anthropic refuses without it."""
    management = fields.get("context_management")
    if fields.pop("thinking", None) and isinstance(management, dict):
        edits = management.get("edits")
        management["edits"] = [
            edit
            for edit in (edits if isinstance(edits, list) else ())
            if isinstance(edit, dict) and not str(edit.get("type")).startswith("clear_thinking")
        ]


def apply_rules(api: str, fields: Object, target: Target, *, hosted: bool) -> list[str]:
    """Applies the rules to a request that passes through. Returns the dropped fields' names."""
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


def apply_prompt_rules(prompt: Prompt, target: Target) -> None:
    """Applies the rules to a request that is being translated."""
    drop = target.drop
    prompt.dropped += [name for name in prompt.options if name in drop]
    prompt.options = {name: value for name, value in prompt.options.items() if name not in drop}
    if "reasoning" in drop and (prompt.thinking is not None or prompt.effort):
        prompt.thinking = prompt.effort = prompt.budget = None
        prompt.dropped.append("reasoning")
    if "parallel_tool_calls" in drop and prompt.parallel is not None:
        prompt.parallel = None
        prompt.dropped.append("parallel_tool_calls")
    if "system_turns" in drop:
        opening = True
        for turn in prompt.turns:
            opening &= turn.role == "system"
            turn.role = "user" if turn.role == "system" and not opening else turn.role
    if prompt.max_tokens and target.max_tokens:
        prompt.max_tokens = min(prompt.max_tokens, target.max_tokens)


def refuse_stored(fields: Object) -> None:
    """Raises `ApiError` if the request names a file or other content that a provider stores.

    All tenants share one account there, so such an id could belong to another tenant.
    """
    if fields.get("mcp_servers"):
        raise untranslatable("mcp_servers", "'mcp_servers'")
    for name in ("container", "thread"):
        if fields.get(name):
            raise _stored(name)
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
