"""Requests to the Gemini API."""

from urllib.parse import quote

from fairgate.translate.neutral import Media, Prompt, Text, Thought, ToolCall, ToolResult, Turn
from fairgate.translate.providers import base
from fairgate.translate.providers.base import Request, Target, given
from fairgate.translate.relay import MINTED
from fairgate.translate.seals import ON_CALL, ON_TEXT
from fairgate.translate.turns import attachments, split_system
from fairgate.wire.json import Object

# Gemini takes this in place of a signature on a call that it did not make.
PLACEHOLDER = "skip_thought_signature_validator"
_OPTIONS = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "stop": "stopSequences",
    "seed": "seed",
    "presence_penalty": "presencePenalty",
    "frequency_penalty": "frequencyPenalty",
}
_MODES = {"auto": "AUTO", "none": "NONE", "required": "ANY"}
_MAX_BUDGET = 24576  # of the Flash models; Claude Code asks for more
_LEVELS = {"none": "minimal", "xhigh": "high", "max": "high"}


def model_path(target: Target, method: str) -> str:
    # With a wildcard model, the name is a client's text.
    return f"/v1beta/models/{quote(target.model.removeprefix('models/'), safe='')}:{method}"


def request(prompt: Prompt, target: Target, stream: bool) -> Request:
    opening, turns = split_system(prompt.turns)
    system = [{"text": part.text} for part in opening if isinstance(part, Text)]
    config = base.options(prompt, _OPTIONS)
    config |= given(maxOutputTokens=prompt.max_tokens, thinkingConfig=_thinking(prompt, target))
    if prompt.format:
        config |= given(
            responseMimeType="application/json", responseJsonSchema=prompt.format.schema
        )
    body = _tools(prompt) | given(systemInstruction=given(parts=system), generationConfig=config)
    body["contents"] = _contents(turns)
    method = "streamGenerateContent?alt=sse" if stream else "generateContent"
    return Request(model_path(target, method), body)


def _tools(prompt: Prompt) -> Object:
    if not prompt.tools:
        return {}
    base.drop_tool_hints(prompt)
    # `parameters` would refuse most of JSON Schema.
    declarations = [
        given(name=alias, description=tool.description, parametersJsonSchema=tool.parameters())
        for alias, tool in prompt.tools
    ]
    calling = given(
        mode=_MODES.get(prompt.choice or ""), allowedFunctionNames=prompt.forced and [prompt.forced]
    )
    config = given(functionCallingConfig=calling)
    return given(tools=[{"functionDeclarations": declarations}], toolConfig=config)


def _thinking(prompt: Prompt, target: Target) -> Object:
    effort = base.effort_of(prompt)
    config = given(includeThoughts=prompt.thinking or None)
    if target.thinking_budgets and prompt.thinking is False:
        return {"thinkingBudget": 0}
    if target.thinking_budgets:
        budget = min(base.budget_of(prompt), _MAX_BUDGET)
        return config | given(thinkingBudget=budget if effort else None)
    if prompt.thinking is False:
        effort = effort or "low"  # these models cannot stop, and not all have "minimal"
    return config | given(thinkingLevel=effort and _LEVELS.get(effort, effort).upper())


def _contents(turns: list[Turn]) -> list[Object]:
    contents: list[Object] = []
    for turn in turns:
        role = "model" if turn.role == "assistant" else "user"
        parts = _said(turn) if role == "model" else _heard(turn)
        if contents and contents[-1]["role"] == role:
            contents[-1]["parts"] += parts
        elif parts:
            contents.append({"role": role, "parts": parts})
    return contents


def _said(turn: Turn) -> list[Object]:
    parts: list[Object] = []
    signature, first_call = None, True
    for part in turn.parts:
        if isinstance(part, Thought) and part.seal and part.seal.kind == ON_TEXT:
            signature = part.seal.value
        elif isinstance(part, Text):
            parts.append(given(text=part.text, thoughtSignature=signature))
            signature = None
        elif isinstance(part, ToolCall):
            own = part.seal.value if part.seal and part.seal.kind == ON_CALL else None
            call = {**_id(part.id), "name": part.name, "args": part.arguments}
            # Of parallel calls, only the first is signed.
            needed = own or (PLACEHOLDER if first_call else None)
            parts.append(given(functionCall=call, thoughtSignature=needed))
            first_call = False
    if signature and parts:
        parts.append({"text": "", "thoughtSignature": signature})
    return parts


def _heard(turn: Turn) -> list[Object]:
    results = [
        {
            "functionResponse": {
                **_id(part.id),
                "name": part.name,
                "response": {"error" if part.is_error else "output": part.text()},
            }
        }
        for part in turn.parts
        if isinstance(part, ToolResult)
    ]
    return [*results, *map(_part, attachments(turn))]


def _id(call_id: str) -> Object:
    return {} if call_id.startswith(MINTED) else {"id": call_id}


def _part(part: Text | Media) -> Object:
    if isinstance(part, Text):
        return {"text": part.text}
    if part.url:
        return {"fileData": {"fileUri": part.url}}
    return {"inlineData": {"mimeType": part.mime, "data": part.data}}
