"""Reads requests of the Responses API. Every tool that the client runs becomes a function."""

from fairgate.wire.json import Object
from fairgate.wire.translate.arguments import INVALID_JSON
from fairgate.wire.translate.clients import base
from fairgate.wire.translate.neutral import (
    Media,
    Prompt,
    Text,
    Thought,
    Tool,
    ToolCall,
    ToolResult,
    Turn,
)
from fairgate.wire.translate.nodes import Node, untranslatable
from fairgate.wire.translate.seals import read_seal

_SEARCH = "tool_search"
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as text."}},
    "required": ["input"],
    "additionalProperties": False,
}
_NATIVE_ITEMS = (None, "message", "reasoning", "function_call", "function_call_output")


def needs_chat(fields: Object) -> bool:
    """Whether a Responses request holds what vLLM's own `/v1/responses` refuses."""
    tools, items = (
        [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
        for value in (fields.get("tools"), fields.get("input"))
    )
    return any(tool.get("type") in ("namespace", "custom", _SEARCH) for tool in tools) or any(
        item.get("type") not in _NATIVE_ITEMS
        or item.get("namespace")
        # Marked state is `unmarked` before it reaches an engine.
        or (item.get("encrypted_content") and not read_seal(item["encrypted_content"]))
        for item in items
    )


def read_responses(request: Node) -> Prompt:
    prompt = base.new_prompt(request)
    request.refuse("previous_response_id", "conversation", "background", "prompt", "top_logprobs")
    request.raw("store")
    if "message.output_text.logprobs" in request.strings("include"):
        raise untranslatable("include", "'message.output_text.logprobs'")
    prompt.max_tokens = request.count("max_output_tokens")
    reasoning, text = request.child("reasoning"), request.child("text")
    prompt.thinking = True if reasoning.text("summary") else None
    base.read_effort(prompt, reasoning, "effort")
    prompt.format = base.read_format(text.child("format"), text.child("format"))
    if verbosity := text.text("verbosity"):
        prompt.options["verbosity"] = verbosity
    prompt.dropped += reasoning.unread() + text.unread()
    _add_tools(prompt, request)
    prompt.turns = [Turn("system", [Text(request.text("instructions"))])]
    if isinstance(said := request.raw("input"), str):
        prompt.turns.append(Turn("user", [Text(said)]))
    else:
        prompt.turns += [_turn(prompt, item) for item in request.children("input")]
    _read_choice(prompt, request)
    return prompt


def _add_tools(prompt: Prompt, holder: Node, namespace: str = "") -> list[str]:
    """Adds the holder's tools to the prompt, and returns their aliases."""
    aliases = []
    for node in holder.children("tools"):
        kind = node.need("type", str)
        if kind == "namespace" and not namespace:
            aliases += _add_tools(prompt, node, node.need("name", str))
        elif kind.startswith("web_search"):
            prompt.dropped.append(f"tools.{kind}")  # agents offer it unasked, and work without it
        else:
            tool = _tool(node, kind)
            if namespace:
                tool.namespace = namespace
                tool.description = f"{holder.text('description')}\n\n{tool.description}".strip()
            prompt.tools.add(tool)
            aliases.append(prompt.tools.alias(tool.name, namespace))
    return aliases


def _tool(node: Node, kind: str) -> Tool:
    description = node.text("description")
    if kind == "function":
        return base.read_function(node)
    if kind == "custom":
        rules = node.child("format")
        if grammar := rules.text("definition"):
            description += (
                f"\n\n`input` must follow this {rules.text('syntax')} grammar:\n{grammar}"
            )
        return Tool(node.need("name", str), description, _FREE_TEXT, form="custom")
    if kind == _SEARCH and node.text("execution") == "client":
        return Tool(_SEARCH, description, node.get("parameters", dict), form="search")
    raise node.unknown("A tool")


def _read_choice(prompt: Prompt, request: Node) -> None:
    def chosen(node: Node) -> str:
        if node.text("type") not in ("function", "custom"):
            raise node.unknown("A tool choice")
        return prompt.tools.chosen(node.need("name", str), node.text("namespace"))

    if not isinstance(request.raw("tool_choice"), dict):
        prompt.choice = request.one_of("tool_choice", ("auto", "none", "required"))
    elif (choice := request.child("tool_choice")).text("type") == "allowed_tools":
        prompt.choice = choice.one_of("mode", ("auto", "required"))
        prompt.tools.keep(set(map(chosen, choice.children("tools"))))
    else:
        prompt.choice, prompt.forced = "required", chosen(choice)


def _turn(prompt: Prompt, item: Node) -> Turn:
    match item.text("type") or "message":
        case "message":
            return _message(item)
        case "reasoning":
            parts = item.children("content") or item.children("summary")
            text = "\n\n".join(part.text("text") for part in parts)
            return Turn("assistant", [Thought(text, read_seal(item.raw("encrypted_content")))])
        case "function_call" | "custom_tool_call":
            name = prompt.tools.alias(item.need("name", str), item.text("namespace"))
            return Turn("assistant", [ToolCall(item.need("call_id", str), name, _arguments(item))])
        case "tool_search_call":
            name, query = prompt.tools.alias(_SEARCH), item.child("arguments").value
            return Turn("assistant", [ToolCall(item.need("call_id", str), name, query)])
        case "function_call_output" | "custom_tool_call_output":
            content = [_part(block) for block in item.blocks("output")]
            return Turn("user", [ToolResult(item.need("call_id", str), content, item.path)])
        case "tool_search_output":
            found = Text(f"Tools now available: {', '.join(_add_tools(prompt, item)) or 'none'}")
            return Turn("user", [ToolResult(item.need("call_id", str), [found], item.path)])
        case "additional_tools":
            _add_tools(prompt, item)
            return Turn("system", [])
        case "web_search_call":
            prompt.dropped.append("input.web_search_call")  # a record, without its results
            return Turn("assistant", [])
    raise item.unknown("An item")


def _arguments(call: Node) -> Object:
    if call.text("type") == "custom_tool_call":
        return {"input": call.text("input")}
    # Codex keeps a call that the model has botched, so a refusal would end the conversation.
    arguments = base.read_arguments(call)
    return {INVALID_JSON: call.text("arguments")} if arguments is None else arguments


def _message(item: Node) -> Turn:
    content = [_part(block) for block in item.blocks("content")]
    match item.need("role", str):
        case "user":
            return Turn("user", [*content])
        case "assistant":
            return Turn("assistant", [*map(base.only_text, content)])
        case "system" | "developer":
            return Turn("system", [*map(base.only_text, content)])
    raise item.wrong("role", "one of user, assistant, system, developer")


def _part(block: Node) -> Text | Media:
    match block.need("type", str):
        case "text" | "input_text" | "output_text":
            return Text(block.need("text", str))
        case "refusal":
            return Text(block.need("refusal", str))
        case "input_image":
            block.refuse("file_id")
            return base.read_media("image", block.need("image_url", str), block.path)
        case "input_file":
            return base.read_file(block)
    raise block.unknown("Content")
