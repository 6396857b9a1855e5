"""What admission is told about a request."""

from msgspec.json import decode

from fairgate.admission.leases import Claim
from fairgate.admission.rates import rates_of
from fairgate.budgets.book import Scope
from fairgate.config.schema import Config
from fairgate.fairshare.messages import Ask
from fairgate.fairshare.prefixes import prefix_hashes
from fairgate.inference.flight import Flight
from fairgate.tenancy.authenticator import Caller
from fairgate.wire.endpoints import EMBEDDINGS
from fairgate.wire.json import encode
from fairgate.wire.prefix import with_stable_prefix
from fairgate.wire.usage import Usage

# A hold takes the prompt as twice its estimate, plus a chat template for each prompt.
TEMPLATE_TOKENS = 64


def scopes_of(caller: Caller, tags: tuple[str, ...]) -> tuple[Scope, ...]:
    scopes: tuple[Scope, ...] = (("org", caller.org), ("team", caller.team), ("key", caller.key_id))
    if caller.project:
        scopes += (("project", f"{caller.team}/{caller.project}"),)
    return (*scopes, *(("tag", tag) for tag in tags)) if tags else scopes


def make_claim(flight: Flight, config: Config) -> Claim:
    caller, call, prices = flight.caller, flight.call, flight.model.prices
    rates = None if flight.ticketed else rates_of(caller, config)
    if flight.endpoint.usage is None:
        return Claim(caller.key_id, rates, 0, (), flight.model.name, prices.unit, 0, 0)
    prompt = 2 * call.prompt_estimate + TEMPLATE_TOKENS * (call.sequences // call.choices)
    longest = min(call.token_limit or config.budget_hold_tokens, config.budget_hold_tokens)
    output = longest * call.sequences if flight.endpoint.reader else 0
    return Claim(
        caller.key_id,
        rates,
        call.prompt_estimate,
        scopes_of(caller, flight.tags),
        flight.model.name,
        prices.unit,
        prompt + output,
        prices.cost(Usage(prompt, output)),
    )


def make_ask(flight: Flight) -> Ask:
    caller, call, model = flight.caller, flight.call, flight.model
    weight = call.sequences
    prefix: tuple[int, ...] = ()
    if flight.endpoint is EMBEDDINGS and model.capacity is not None:
        # Libraries send inputs by the thousand, and each holds a slot for a single step.
        weight = min(weight, model.capacity)
    if len(model.engines) > 1 and flight.endpoint.reader is not None:
        public = encode(with_stable_prefix(decode(call.public))) if call.wide else call.public
        prefix = prefix_hashes(f"{flight.scope.salt} {model.upstream_name}", public)
    return Ask(
        flight.reply.request_id,
        caller.org,
        caller.team,
        caller.key_id,
        model.engines,
        weight,
        (model.batch or caller.batch or flight.lowered) and not flight.ticketed,
        call.stream,
        call.size,
        prefix,
        model=model.name,
    )
