"""From a request's fields to its model, and to a call that suits every upstream it may reach."""

import re

from sanic import Request

from fairgate import translate
from fairgate.inference.catalog import Catalog, Model
from fairgate.tenancy.authenticator import Caller
from fairgate.wire.call import Call
from fairgate.wire.endpoints import COUNT_TOKENS, MESSAGES, RESPONSES, Endpoint
from fairgate.wire.errors import invalid
from fairgate.wire.history import History
from fairgate.wire.json import Object
from fairgate.wire.media import MediaRules
from fairgate.wire.rewrite import model_name, rewrite

_ANTHROPIC_HEADERS = ("anthropic-version", "anthropic-beta")
_NAMES = re.compile(r"[A-Za-z0-9._, -]{0,4096}")


def choose_model(catalog: Catalog, fields: Object, caller: Caller) -> Model:
    """Leaves in `fields` the name that the answer will carry, which is never an alias."""
    if catalog.default is not None and fields.get("model") in (None, ""):
        fields["model"] = catalog.default
    model = catalog.find(model_name(fields), caller)
    if not model.takes_any_name:
        fields["model"] = model.name
    return model


def make_call(
    request: Request,
    endpoint: Endpoint,
    fields: Object,
    history: History | None,
    model: Model,
    caller: Caller,
    media: MediaRules,
) -> tuple[Call, tuple[Model, ...]]:
    """Also gives the fallbacks that it may use."""
    wide = model.takes_unknown_fields
    fallbacks = model.fallbacks and model.fallbacks_for(caller, fetches_media=False)
    if fallbacks:
        wide |= any(each.takes_unknown_fields for each in fallbacks)
    wide = wide and endpoint.name in translate.APIS
    if model.max_tokens is not None:
        translate.clamp(fields, model.max_tokens)
    needs_chat = endpoint is RESPONSES and translate.needs_chat(fields)
    call = rewrite(endpoint, fields, model.extra_fields, media, wide=wide, history=history)
    call.needs_chat = needs_chat
    if wide and endpoint in (MESSAGES, COUNT_TOKENS):
        call.headers = _anthropic_headers(request)
    if fallbacks and media.fetched:
        fallbacks = model.fallbacks_for(caller, fetches_media=True)
    return call, fallbacks


def asks_for_batch(request: Request) -> bool:
    if (wish := request.headers.getone("x-fairgate-class", None)) is None:
        return False
    if (wish := wish.strip().lower()) not in ("interactive", "batch"):
        raise invalid("X-Fairgate-Class", "X-Fairgate-Class must be 'interactive' or 'batch'.")
    return bool(wish == "batch")


def _anthropic_headers(request: Request) -> dict[str, str]:
    headers = {}
    for name in _ANTHROPIC_HEADERS:
        if value := ",".join(request.headers.getall(name, ())):
            if not _NAMES.fullmatch(value):
                raise invalid(name, f"The header {name} must be a list of names.")
            headers[name] = value
    return headers
