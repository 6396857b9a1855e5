"""Sends a case to the gateway, with retries, and classifies the ways in which that can fail."""

import asyncio
import random
import time
from typing import Any

import httpx
import msgspec

from fairgate.infra.transport.adapter import read_bounded
from fairgate.toolkit.evals.documents import parse_json
from fairgate.toolkit.evals.golden import Case
from fairgate.toolkit.evals.scoring import Answer, Call

CONNECT_SECONDS = 10
MAX_ANSWER_BYTES = 4 * 1024 * 1024
TRIES = 4
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 60


class CannotRun(Exception):
    """The whole run must stop, as after a wrong key: no other case would fare better."""


class Unavailable(Exception):
    """A temporary fault, which is retried and says nothing about the model."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.wait = min(float(retry_after), MAX_WAIT_SECONDS) if retry_after.isdecimal() else 0


class Unanswered(Exception):
    """The case fails: it was refused, or its answer was too slow or too long."""


class _Function(msgspec.Struct):
    name: str
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    function: _Function


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]
    model: str | None = None


class Client:
    """Asks one gateway for chat completions."""

    def __init__(
        self, transport: httpx.AsyncBaseTransport, url: str, key: str, timeout: float
    ) -> None:
        self._transport = transport
        self._url = url
        self._timeout = timeout
        self._headers = {
            b"authorization": f"Bearer {key}".encode(),
            b"content-type": b"application/json",
            b"cache-control": b"no-cache",
        }

    async def ask(self, case: Case, model: str | None) -> tuple[Answer | Unanswered, float]:
        """The answer, and the seconds that the last try took. Raises CannotRun or Unavailable."""
        fields = case.request | {"messages": case.messages} | ({"model": model} if model else {})
        body = msgspec.json.encode(fields)
        for number in range(TRIES - 1):
            try:
                return await self._timed(body)
            except Unavailable as error:
                backoff = FIRST_WAIT_SECONDS * 2**number * random.uniform(0.5, 1)
                await asyncio.sleep(error.wait + backoff)
        return await self._timed(body)

    async def _timed(self, body: bytes) -> tuple[Answer | Unanswered, float]:
        start = time.monotonic()
        try:
            return await self._exchange(body), time.monotonic() - start
        except Unanswered as failure:
            return failure, time.monotonic() - start

    async def _exchange(self, body: bytes) -> Answer:
        connected = False

        async def trace(event: str, _: object) -> None:
            nonlocal connected
            connected = connected or "send_request" in event

        request = httpx.Request(
            "POST",
            f"{self._url}/v1/chat/completions",
            headers=self._headers,
            content=body,
            extensions={"timeout": {"connect": CONNECT_SECONDS}, "trace": trace},
        )
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._transport.handle_async_request(request)
                content = await _read(response)
        except (httpx.ConnectError, httpx.ConnectTimeout, TimeoutError) as error:
            if connected:
                raise Unanswered(f"did not come within {self._timeout:g} s") from None
            raise CannotRun(f"cannot reach {self._url}: {str(error) or 'timed out'}") from None
        except httpx.HTTPError:
            raise Unavailable("the connection broke before a full answer came") from None
        if response.status_code != 200:
            raise self._refusal(response, content)
        try:
            return _answer(msgspec.convert(parse_json(content), _Completion))
        except (ValueError, IndexError, msgspec.ValidationError):
            raise CannotRun(f"the answer from {self._url} is not a chat completion") from None

    def _refusal(self, response: httpx.Response, content: str) -> Exception:
        status, error = response.status_code, _error_in(content)
        message = f"HTTP {status}" + (f": {error['message']}" if "message" in error else "")
        if status in (400, 422) and error.get("param") == "model":
            return CannotRun(f"{message} Name one with --model.")
        if status in (400, 413, 422) and error:
            return Unanswered(f"was refused with {message}")
        if (status in (408, 429) or status >= 500) and error.get("code") != "insufficient_quota":
            return Unavailable(message, response.headers.get("retry-after", ""))
        return CannotRun(f"{self._url} answers {message}")


async def _read(response: httpx.Response) -> str:
    too_large = Unanswered(f"is larger than {MAX_ANSWER_BYTES >> 20} MiB")
    return (await read_bounded(response, MAX_ANSWER_BYTES, too_large)).decode(errors="replace")


def _error_in(content: str) -> dict[str, Any]:
    try:
        return dict(parse_json(content)["error"])
    except (ValueError, LookupError, TypeError):
        return {}


def _answer(completion: _Completion) -> Answer:
    choice = completion.choices[0]
    text = choice.message.content or choice.message.refusal or ""
    functions = (call.function for call in choice.message.tool_calls or ())
    return Answer(
        text if isinstance(text, str) else "".join(part.text for part in text),
        [Call(function.name, function.arguments or "") for function in functions],
        choice.finish_reason or "",
        completion.model or "",
    )
