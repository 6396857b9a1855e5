"""Everything that is known about one request, from its checks to its record."""

from dataclasses import dataclass

from fairgate.admission.leases import Lease, Permit
from fairgate.inference.attempt import Attempt
from fairgate.inference.catalog import Model
from fairgate.inference.isolation import Scope
from fairgate.inference.reply import Reply
from fairgate.tenancy.authenticator import Caller
from fairgate.wire.call import Call
from fairgate.wire.endpoints import Endpoint


@dataclass(slots=True, eq=False)
class Flight:
    endpoint: Endpoint
    caller: Caller
    scope: Scope
    model: Model
    call: Call
    reply: Reply
    received_at: float  # when the last byte of the body came
    tags: tuple[str, ...]
    lowered: bool  # to batch, by its own header
    max_response_bytes: int
    permit: Permit | None = None
    waited: float = 0.0  # in the queue, over all its stays
    lease: Lease | None = None
    attempt: Attempt | None = None  # the latest
