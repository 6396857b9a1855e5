"""How an attempt fails, and when the next one is made."""

import os
import socket
import ssl
from collections.abc import Iterable

FIRST_DELAY = 2.0
MAX_DELAY = 120.0
JITTER = 0.25
# A receiver that breaks on Friday evening is mended on Monday.
GIVE_UP_SECONDS = 72 * 3600
# For an alert that grew old while no gateway ran.
MIN_ATTEMPTS = 6


class Undelivered(Exception):
    """A failed attempt; `final` if another cannot help.

    The message is logged, so it holds no secret, no URL and no text of the receiver's.
    """

    def __init__(self, reason: str, *, final: bool = False, settled: Iterable[str] = ()) -> None:
        super().__init__(reason)
        self.final = final
        # Recipients to leave out of further attempts.
        self.settled = frozenset(settled)


def retry_delay(attempts: int, age: float, chance: float) -> float | None:
    """The wait after that many failed attempts, or None to give up. `chance` is from 0 to 1."""
    if age >= GIVE_UP_SECONDS and attempts >= MIN_ATTEMPTS:
        return None
    delay = min(FIRST_DELAY * 2.0 ** min(attempts - 1, 32), MAX_DELAY)
    return delay * (1 + JITTER * (2 * chance - 1))


def network_reason(error: BaseException) -> str:
    """Describes a network failure by its type and number, since libraries' texts quote the peer."""
    cause: BaseException | None = error
    while cause is not None:
        match cause:
            case ssl.SSLCertVerificationError():
                return "the certificate is not trusted; see ca_file"
            case ssl.SSLError():
                return "the TLS handshake failed"
            case socket.gaierror():
                return "the host name does not resolve"
            case TimeoutError():
                return "no answer in time"
            case OSError(errno=int(number)):
                return os.strerror(number).lower()
        cause = cause.__cause__ or cause.__context__
    return f"the exchange failed ({type(error).__name__})"
