"""The engine's refusals, and the shapes that vLLM gives them."""

import re
from typing import Any

_MISSING = re.compile(r"missing required field `(\w+)`")
_LOCATION = re.compile(r" - at `\$(.*)`$")


class Refusal(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        kind: str = "BadRequestError",
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.kind = kind

    def openai_shape(self) -> dict[str, Any]:
        error = {"message": str(self), "type": self.kind, "param": self.param, "code": self.status}
        return {"error": error}

    def messages_shape(self) -> dict[str, Any]:
        return {"type": "error", "error": {"type": self.kind, "message": str(self)}}


class InvalidBody(Refusal):
    """The body does not match the route's schema."""

    def __init__(self, problem: str) -> None:
        where, missing = _LOCATION.search(problem), _MISSING.search(problem)
        param = "body" + (where[1] if where else "") + (f".{missing[1]}" if missing else "")
        super().__init__(f"1 validation error: {problem}", param, kind="Bad Request")

    def messages_shape(self) -> dict[str, Any]:
        # vLLM's web framework sends this one, before it matters which API was called.
        return self.openai_shape()
