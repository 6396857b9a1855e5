"""An upstream's failures: whose fault each is, whether to retry, and what the client is told."""

from enum import Enum

import msgspec

from fairgate.wire.errors import ApiError

MAX_MESSAGE_CHARS = 4096
TOO_LARGE = "response_too_large"
# Any other 4xx is about the gateway's account or its way there: no credit, a proxy, a dead route.
_ABOUT_THE_REQUEST = (400, 413, 415, 422)


class Blame(Enum):
    """Who caused a failure, which decides what is tried next."""

    REQUEST = "request"  # any upstream would refuse it: final
    BUSY = "busy"  # the upstream is well but full: try another
    UPSTREAM = "upstream"  # try another, and avoid this one for a while
    RECLAIMED = "reclaimed"  # the gateway closed it to make room for an owner


class Fault(Exception):
    """A failed upstream call, with the error that the client gets if nothing else serves it."""

    retryable = True  # on the same upstream; `blame` says whether another one can help
    wait: float | None = None  # in seconds, if the upstream said
    event: bytes | None = None  # the upstream's own report, if it came in a stream

    def __init__(self, blame: Blame, error: ApiError) -> None:
        super().__init__(error.message)
        self.blame = blame
        self.error = error

    @property
    def is_final(self) -> bool:
        """Whether no other upstream or model may be tried."""
        return self.blame in (Blame.REQUEST, Blame.RECLAIMED)


def broken(reason: str) -> Fault:
    return Fault(Blame.UPSTREAM, ApiError(502, "upstream_error", f"The upstream failed: {reason}."))


def too_large(limit: int) -> Fault:
    message = f"The answer exceeds the limit of {limit} bytes. Ask for less."
    return Fault(Blame.REQUEST, ApiError(400, TOO_LARGE, message))


def reported(event: bytes) -> Fault:
    fault = from_event(event)
    fault.event = event
    return fault


def reclaimed(status: int) -> Fault:
    message = "The request ran on a borrowed slot, and its owner needed it back. Send it again."
    error = ApiError(status, "slot_reclaimed", message, headers={"retry-after": "1"})
    return Fault(Blame.RECLAIMED, error)


class _Detail(msgspec.Struct):
    message: str = ""
    param: object = None
    code: object = None
    type: object = None


class _Body(_Detail):
    error: _Detail | str | None = None


def _detail(body: bytes) -> _Detail:
    try:
        parsed = msgspec.json.decode(body, type=_Body)
    except (ValueError, RecursionError):
        return _Detail()
    return _Detail(parsed.error) if isinstance(parsed.error, str) else parsed.error or parsed


def from_status(status: int, body: bytes) -> Fault:
    """Converts an upstream's error status and body.

    Only a complaint about the request is quoted: other texts describe the site's insides.
    """
    detail = _detail(body)
    if status in (429, 503, 529):
        message = "The model is busy. Try again shortly."
        busy = ApiError(503, "upstream_busy", message, headers={"retry-after": "1"})
        return Fault(Blame.BUSY, busy)
    if status in (401, 403):
        return broken("it refused the gateway's own key; the operator should check key_file")
    if status == 404 and "model" in detail.message.lower():
        # vLLM's text would list every model that it serves.
        return broken("it does not know this model; the operator should check upstream_model")
    if status in (404, 405, 501):
        message = "This model does not serve this route."
        return Fault(Blame.REQUEST, ApiError(404, "route_not_served", message, param="model"))
    if status in _ABOUT_THE_REQUEST:
        message = detail.message[:MAX_MESSAGE_CHARS] or "The upstream refused the request."
        param = detail.param[:200] if isinstance(detail.param, str) else None
        too_long = "maximum context length" in message
        code = "context_length_exceeded" if too_long else "invalid_request"
        return Fault(Blame.REQUEST, ApiError(status, code, message, param=param))
    if 300 <= status < 400:
        return broken("it answered with a redirect, which is never followed")
    return broken(f"it answered with status {status}")


def from_event(data: bytes) -> Fault:
    """Converts an error that arrives in a stream, after a 200."""
    detail = _detail(data)
    if isinstance(detail.code, int) and 400 <= detail.code < 600:
        return from_status(detail.code, data)
    if detail.type in ("invalid_request_error", "BadRequestError"):
        return from_status(400, data)
    if detail.type in ("overloaded_error", "rate_limit_error"):
        return from_status(503, data)
    return broken("it reported an error in its stream")
