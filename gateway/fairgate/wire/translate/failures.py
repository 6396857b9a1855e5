"""Reads a provider's errors: whether to retry, how long to wait, and if the context is full."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz

import msgspec

from fairgate.wire import faults
from fairgate.wire.errors import OVERFLOW, ApiError
from fairgate.wire.faults import Blame, Fault
from fairgate.wire.json import Object, encode

MAX_WAIT = 86_400.0
_SECONDS = re.compile(r"\d{1,12}(\.\d{1,12})?", re.ASCII)
_TOO_LONG = re.compile(
    r"prompt is too long|maximum context length|exceed context limit"
    r"|exceeds? the (available )?context (length|window|size)|longer than the context length"
    r"|input token count.{0,20} exceeds the maximum|longer than the maximum model length"
    r"|exceed the configured limit",
    re.IGNORECASE,
)
_N = r"\d{1,10}"
# From the most telling wording to the least.
_FIGURES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"length is (?P<limit>{_N}).*total of (?:at least )?(?P<used>{_N})",
        rf"length is (?P<limit>{_N}).*(?:contains|resulted in|requested|has)"
        rf"(?: at least| about)? (?P<used>{_N}) (?:input )?tokens",
        rf"limit of (?P<limit>{_N}) tokens.*resulted in (?P<used>{_N})",
        rf"\((?:length )?(?P<used>{_N})(?: tokens)?\)\D*(?P<limit>{_N})",
    )
]
_ANTHROPIC_WORDS = ("prompt is too long", "input length and `max_tokens` exceed context limit")
# A complaint about a request can begin with any text of the client's, but a colon follows that.
_NO_CREDIT = re.compile(r"Your credit balance is too low[^:]*")
_BAD_KEY = re.compile(r"(API_KEY_INVALID|API key not valid|API key expired)[^:]*")
_BILLING = ("insufficient_quota", "billing_error")
# The status that an error in a stream stands for, by its code or type.
_STATUSES = {
    "authentication_error": 401,
    "permission_error": 403,
    "request_too_large": 413,
    "rate_limit_exceeded": 429,
}
# The codes with which OpenAI fails a response that it has begun, for its prompt's sake.
_BAD_PROMPT = re.compile(r"invalid_prompt|image|policy")


def fault(api: str, status: int, headers: Mapping[bytes, bytes], body: bytes, now: float) -> Fault:
    """Reads an answer whose status is not 200. Header names are lower case; `now` is Unix time."""
    return _in_clients_words(api, _from_status(status, headers, _detail(body), now))


def stream_fault(api: str, event: bytes) -> Fault:
    """Reads an error event of a stream that passes through."""
    return _in_clients_words(api, in_stream(event))


@contextmanager
def translating(api: str) -> Iterator[None]:
    """Turns whatever goes wrong with an answer inside this block into a `Fault`."""
    try:
        yield
    except Fault as found:
        _in_clients_words(api, found)
        raise
    except (ValueError, OverflowError, RecursionError):
        raise faults.broken("its answer is not what its API returns") from None


def cut_short() -> Fault:
    return faults.broken("it ended the stream before the answer was complete")


def in_stream(data: bytes) -> Fault:
    """Reads an error that arrives after a 200."""
    detail = _detail(data)
    code = detail.get("code")
    if isinstance(code, int) and 400 <= code < 600:
        return _from_status(code, {}, detail, 0)
    status = 400 if _BAD_PROMPT.search(str(code)) else _STATUSES.get(str(code))
    status = status or _STATUSES.get(str(detail.get("type")))
    found = _from_status(status or 500, {}, detail, 0)
    if not status and found.retryable:
        found = faults.from_event(data)
        found.retryable = found.blame is not Blame.REQUEST
    return found


def _from_status(status: int, headers: Mapping[bytes, bytes], detail: Object, now: float) -> Fault:
    said, code = str(detail.get("message") or ""), detail.get("code")
    message = said[: faults.MAX_MESSAGE_CHARS]
    # Ollama reports a full context with 500 as well; a rate limit may speak of tokens too.
    if status in (400, 413, 422, 500) and (code == OVERFLOW or _TOO_LONG.search(message)):
        error = ApiError(400, OVERFLOW, message or "The prompt exceeds the context window.")
        return _not_again(Fault(Blame.REQUEST, error))
    if code in _BILLING or detail.get("type") in _BILLING or _NO_CREDIT.fullmatch(said):
        return _not_again(faults.broken("the gateway's account has no credit"))
    if status == 400 and _BAD_KEY.fullmatch(said):
        status = 401  # Gemini's way to say so
    found = faults.from_status(status, encode({"error": detail | {"message": message}}))
    advice = headers.get(b"x-should-retry")
    passing = status in (408, 409, 429) or (status >= 500 and status != 501)
    found.retryable = found.blame is not Blame.REQUEST and (
        advice == b"true" if advice else passing
    )
    found.wait = _wait(headers, detail, now)
    return found


def _not_again(found: Fault) -> Fault:
    found.retryable = False
    return found


def _in_clients_words(api: str, found: Fault) -> Fault:
    """Rewords a full context for Claude Code, which reads from the words how much to compact."""
    said = found.error.message
    if api == "messages" and found.error.code == OVERFLOW and not said.startswith(_ANTHROPIC_WORDS):
        message = "prompt is too long for the model's context window"
        if match := next(filter(None, (form.search(said) for form in _FIGURES)), None):
            message = f"prompt is too long: {match['used']} tokens > {match['limit']} maximum"
        found.error = ApiError(400, OVERFLOW, message)
    return found


def _detail(body: bytes) -> Object:
    """The error object in a body of any provider's shape; empty if there is none."""
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return {}
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("error") or value if isinstance(value, dict) else {}
    return value if isinstance(value, dict) else {"message": value}


def _wait(headers: Mapping[bytes, bytes], detail: Object, now: float) -> float | None:
    """The seconds that the provider asks to be left alone, if it says."""
    after = headers.get(b"retry-after", b"").decode("latin-1").strip()
    hints = [(headers.get(b"retry-after-ms", b"").decode("latin-1").strip(), 1000), (after, 1)]
    if isinstance(details := detail.get("details"), list):
        delays = [str(item.get("retryDelay")) for item in details if isinstance(item, dict)]
        hints += [(delay.removesuffix("s"), 1) for delay in delays]
    for text, per_second in hints:
        if _SECONDS.fullmatch(text):
            return min(float(text) / per_second, MAX_WAIT)
    try:
        date = parsedate_tz(after)
        return min(max(mktime_tz(date) - now, 0), MAX_WAIT) if date else None
    except (ValueError, OverflowError):
        return None
