"""A provider's errors: whether to try again, how long to wait, and whether the context is full."""

import re
from collections.abc import Mapping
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
_NO_CREDIT = re.compile(r"insufficient_quota|billing_error|credit balance is too low")
_BAD_KEY = re.compile(r"API_KEY_INVALID|API key not valid|API key expired")
_STATUSES = {"authentication_error": 401, "permission_error": 403, "request_too_large": 413}


class ProviderFault(Fault):
    """`blame` says whether another upstream can help, `retryable` whether this one can."""

    def __init__(self, fault: Fault, *, retryable: bool, wait: float | None = None) -> None:
        super().__init__(fault.blame, fault.error)
        self.retryable = retryable
        self.wait = wait  # in seconds, if the provider said

    @property
    def overflow(self) -> bool:
        return self.error.code == OVERFLOW


def cut_short() -> Fault:
    return faults.broken("it ended the stream before the answer was complete")


def from_status(
    status: int, headers: Mapping[bytes, bytes], body: bytes, now: float
) -> ProviderFault:
    """For any kind of upstream. Header names are in lower case; `now` is in Unix seconds."""
    detail = _detail(body)
    message = str(detail.get("message") or "")[: faults.MAX_MESSAGE_CHARS]
    # Ollama reports a full context with 500 as well; a rate limit may speak of tokens too.
    if status in (400, 413, 422, 500) and (
        detail.get("code") == OVERFLOW or _TOO_LONG.search(message)
    ):
        error = ApiError(400, OVERFLOW, message or "The prompt exceeds the context window.")
        return ProviderFault(Fault(Blame.REQUEST, error), retryable=False)
    if _NO_CREDIT.search(f"{detail.get('code')} {detail.get('type')} {message[:80]}"):
        return ProviderFault(faults.broken("the gateway's account has no credit"), retryable=False)
    if status == 400 and _BAD_KEY.match(message):
        status = 401  # Gemini's way to say so
    fault = faults.from_status(status, encode({"error": detail | {"message": message}}))
    advice = headers.get(b"x-should-retry")
    passing = status in (408, 409, 429) or (status >= 500 and status != 501)
    retryable = fault.blame is not Blame.REQUEST and (advice == b"true" if advice else passing)
    return ProviderFault(fault, retryable=retryable, wait=_wait(headers, detail, now))


def in_stream(data: bytes) -> ProviderFault:
    """For an error that arrives after a 200."""
    detail = _detail(data)
    code, kind = detail.get("code"), str(detail.get("type"))
    if isinstance(code, int) and 400 <= code < 600:
        return from_status(code, {}, data, 0)
    fault = from_status(_STATUSES.get(kind, 500), {}, data, 0)
    if not fault.retryable:
        return fault
    fault = ProviderFault(faults.from_event(data), retryable=True)
    fault.retryable = fault.blame is not Blame.REQUEST
    return fault


def in_clients_words(api: str, error: ApiError) -> ApiError:
    """Claude Code knows an overflow by its wording, and reads from it how much to compact."""
    if api != "messages" or error.code != OVERFLOW or error.message.startswith(_ANTHROPIC_WORDS):
        return error
    message = "prompt is too long for the model's context window"
    if match := next(filter(None, (form.search(error.message) for form in _FIGURES)), None):
        message = f"prompt is too long: {match['used']} tokens > {match['limit']} maximum"
    return ApiError(400, OVERFLOW, message)


def _detail(body: bytes) -> Object:
    try:
        value = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        return {}
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("error") or value if isinstance(value, dict) else {}
    return value if isinstance(value, dict) else {"message": value}


def _wait(headers: Mapping[bytes, bytes], detail: Object, now: float) -> float | None:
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
