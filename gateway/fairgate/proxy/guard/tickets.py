"""Signed tickets that let the sidecar call one guard model, briefly, at one caller's expense."""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode

import msgspec
from msgspec import Struct

from fairgate.tenancy.callers import Caller
from fairgate.wire.endpoints import CHAT, CLASSIFY
from fairgate.wire.errors import ApiError

PREFIX = "fgt-"
PATHS = (CHAT.path, CLASSIFY.path)
# Beyond the guardrail's time-out, for the clocks of replicas.
GRACE_SECONDS = 30


def is_ticket(token: str, path: str) -> bool:
    return token.startswith(PREFIX) and path in PATHS


class GuardTicket(Struct, frozen=True):
    caller: Caller
    model: str
    expires: float


class GuardTickets:
    """Issues and verifies tickets."""

    def __init__(self, master_key: str) -> None:
        # Replicas share the master key, so any of them honours a ticket.
        self._key = hmac.digest(master_key.encode(), b"fairgate guard tickets", "sha256")

    def issue(self, caller: Caller, model: str, until: float) -> str:
        payer = Caller(
            caller.key_id,
            caller.org,
            caller.team,
            project=caller.project,
            user_id=caller.user_id,
            tags=caller.tags,
        )
        body = urlsafe_b64encode(
            msgspec.json.encode(GuardTicket(payer, model, until + GRACE_SECONDS))
        )
        return f"{PREFIX}{body.decode()}.{self._signature(body)}"

    def read(self, token: str, now: float) -> GuardTicket:
        body, _, signature = token.removeprefix(PREFIX).partition(".")
        if token.isascii() and hmac.compare_digest(signature, self._signature(body.encode())):
            ticket = msgspec.json.decode(urlsafe_b64decode(body), type=GuardTicket)
            if now < ticket.expires:
                return ticket
        raise ApiError(401, "invalid_api_key", "The guard ticket is not valid, or has expired.")

    def _signature(self, body: bytes) -> str:
        return hmac.digest(self._key, body, "sha256").hex()
