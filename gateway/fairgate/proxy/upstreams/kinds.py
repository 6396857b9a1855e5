"""What differs between kinds of upstream, beside their bodies."""

from msgspec import UNSET, Struct, UnsetType, json

from fairgate.infra.config import schema
from fairgate.wire.translate.providers.anthropic import VERSION

# Where each lists its models. It is free everywhere, and a provider checks the key there too.
LISTINGS = {
    "vllm": "/v1/models",
    "openai": "/v1/models",
    "anthropic": "/v1/models?limit=1000",
    "gemini": "/v1beta/models?pageSize=1000",
    "ollama": "/api/tags",
}
_KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}


def key_headers(kind: str, key: str | None) -> dict[str, str]:
    if key is None:
        return {}
    return {_KEY_HEADERS[kind]: key} if kind in _KEY_HEADERS else {"authorization": f"Bearer {key}"}


def version_headers(kind: str) -> dict[str, str]:
    return {"anthropic-version": VERSION} if kind == "anthropic" else {}


def health_path(upstream: schema.Upstream, configured: str | None) -> str:
    """The configured one is for the site's own engines: no provider has that route."""
    if configured and upstream.kind in ("vllm", "openai") and not upstream.is_hosted:
        return configured
    return "/health" if upstream.kind == "vllm" else LISTINGS[upstream.kind].partition("?")[0]


def issuer(upstream: schema.Upstream) -> str:
    """Who accepts its signatures. Conversations carry this, so it depends on no process."""
    if upstream.issuer is not None:
        return f"named {upstream.issuer}"
    if upstream.kind in ("vllm", "ollama"):
        return upstream.kind  # they check none
    # OpenAI's encrypted reasoning belongs to one organisation.
    account = upstream.name if upstream.kind == "openai" else ""
    return f"{upstream.kind} {upstream.base_url} {account}"


class ModelCard(Struct):
    id: str = ""
    name: str = ""
    owned_by: str | None = None
    max_model_len: int | None = None


class _Listing(Struct):
    data: list[ModelCard] | UnsetType | None = UNSET  # Ollama sends null when it has none
    models: list[ModelCard] | UnsetType | None = UNSET


def read_listing(body: bytes) -> list[ModelCard] | None:
    """In the form of any kind. None if it is no list of models."""
    try:
        listing = json.decode(body, type=_Listing)
    except (ValueError, RecursionError):
        return None
    cards = listing.models if listing.data is UNSET else listing.data
    if cards is UNSET:
        return None
    for card in cards or ():
        card.id = card.id or card.name.removeprefix("models/")
    return cards or []
