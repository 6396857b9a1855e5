"""What a scheduler is told about a request."""

from fairgate.fairshare.messages import Ask
from fairgate.fairshare.prefixes import prefix_hashes
from fairgate.inference.catalog import Model
from fairgate.inference.isolation import Scope
from fairgate.tenancy.authenticator import Caller
from fairgate.wire.call import Call
from fairgate.wire.endpoints import EMBEDDINGS, Endpoint


def make_ask(
    request_id: str,
    endpoint: Endpoint,
    caller: Caller,
    scope: Scope,
    model: Model,
    call: Call,
    *,
    lowered: bool,
) -> Ask:
    weight = call.sequences
    prefix: tuple[int, ...] = ()
    if endpoint is EMBEDDINGS and model.capacity is not None:
        # Libraries send inputs by the thousand, and each holds a slot for a single step.
        weight = min(weight, model.capacity)
    if len(model.engines) > 1 and endpoint.reader is not None:
        prefix = prefix_hashes(f"{scope.salt} {model.upstream_name}", call.public)
    batch = model.batch or caller.batch or lowered
    return Ask(
        request_id,
        caller.org,
        caller.team,
        caller.key_id,
        model.engines,
        weight,
        batch,
        call.stream,
        len(call.public),
        prefix,
    )
