"""Runs guardrails over the texts of a tool call.

A model wrote the arguments, so they pass the stage "post". What comes back goes toward a model,
so it passes "pre", where the checks for injection are.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from fairgate.infra.config.schema.guardrails import Stage
from fairgate.wire.contracts.mcp import Call, Object, Outcome, Progress
from fairgate.wire.errors import ApiError

_REMOVED = {"type": "text", "text": "[removed: guardrails cannot read this content]"}


class ToolGuarding(Protocol):
    """A caller's guardrails. They refuse with `ApiError`."""

    async def check_values(
        self, stage: Stage, values: Sequence[object], *, request_id: str, role: str
    ) -> list[object]: ...

    def keeps_unreadable(self, stage: Stage, what: str, place: str, *, request_id: str) -> bool: ...


# An object, and the member of it that holds text.
_Place = tuple[Object, str]


class CallScreen:
    """Checks one call's arguments, progress and outcome, and masks them in place."""

    def __init__(self, guarding: ToolGuarding, request_id: str) -> None:
        self._guarding = guarding
        self._request_id = request_id

    async def call(self, call: Call) -> None:
        if call.arguments or call.input_responses:
            both = await self._check("post", [call.arguments, call.input_responses])
            call.arguments, call.input_responses = both

    async def progress(self, batch: list[Progress]) -> None:
        """Checks progress messages. If they are refused they are dropped, and the call goes on."""
        if with_text := [progress for progress in batch if progress.message]:
            try:
                messages = await self._check("pre", [progress.message for progress in with_text])
            except ApiError:
                messages = [None] * len(with_text)
            for progress, message in zip(with_text, messages, strict=True):
                progress.message = message

    async def outcome(self, outcome: Outcome) -> None:
        if (error := outcome.error) and outcome.outcome == "server_error":
            error.message, error.data = await self._check("pre", [error.message, error.data])
        elif outcome.result and (places := self._places(outcome.result)):
            values = await self._check("pre", [holder[name] for holder, name in places])
            for (holder, name), value in zip(places, values, strict=True):
                holder[name] = value

    def _places(self, result: Object) -> list[_Place]:
        """Returns where the result's texts are, and removes binary content that may not pass."""
        # The state must come back to the server as it is, and no model reads it.
        places = _members(result, "content", "requestState", "resultType", "isError")
        blocks = result.get("content", [])
        if any(map(_is_binary, blocks)) and not self._guarding.keeps_unreadable(
            "pre", "binary content", "the tool's result", request_id=self._request_id
        ):
            blocks[:] = [dict(_REMOVED) if _is_binary(block) else block for block in blocks]
        for block in blocks:
            if block["type"] == "resource":
                places += _members(block, "type", "resource") + _members(block["resource"], "blob")
            else:
                places += _members(block, "type", "data" if _is_binary(block) else "")
        return places

    async def _check(self, stage: Stage, values: Sequence[object]) -> list[Any]:
        role = "tool" if stage == "pre" else "assistant"
        return await self._guarding.check_values(
            stage, values, request_id=self._request_id, role=role
        )


def _members(holder: Object, *but: str) -> list[_Place]:
    return [(holder, name) for name in holder if name not in but]


def _is_binary(block: Object) -> bool:
    if block["type"] == "resource":
        return block["resource"].get("blob") is not None
    return block["type"] in ("image", "audio")
