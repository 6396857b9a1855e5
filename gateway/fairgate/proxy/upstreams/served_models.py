"""Asks a server which models it has, and finds out what kind of upstream it is."""

import asyncio

import httpx
from msgspec import UNSET, Struct, UnsetType, json

from fairgate.infra.config import schema
from fairgate.infra.config.secrets import read_secret
from fairgate.proxy.upstreams.upstream import Server, Upstream
from fairgate.wire.providers import PROVIDERS, Provider


class ModelCard(Struct):
    """One entry of a server's list of models."""

    id: str = ""
    name: str = ""
    owned_by: str | None = None
    max_model_len: int | None = None


class _Listing(Struct):
    data: list[ModelCard] | UnsetType | None = UNSET  # Ollama sends null when it has none
    models: list[ModelCard] | UnsetType | None = UNSET


def read_listing(body: bytes) -> list[ModelCard] | None:
    """Reads a list of models in any provider's form. Returns None for anything else."""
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


class ListingError(Exception):
    """Why a server gave no list of models. The message is fit to print."""

    def __init__(self, message: str, *, needs_key: bool = False) -> None:
        super().__init__(message)
        self.needs_key = needs_key


async def served_models(settings: schema.Upstream, timeout: float) -> list[ModelCard]:
    path = PROVIDERS[settings.kind].listing_path
    status, body = await _get(settings, path, timeout)
    if status in (401, 403):
        problem = "it refused the key" if settings.key_file else "it wants an API key"
        raise ListingError(problem, needs_key=True)
    if status != 200:
        raise ListingError(f"{path} answered {status}")
    if (cards := read_listing(body)) is None:
        raise ListingError(f"{path} did not answer with a list of models")
    return cards


async def identify(settings: schema.Upstream, card: ModelCard, timeout: float) -> Provider:
    """The kind of a server that has listed this model in OpenAI's form."""
    for provider in PROVIDERS.values():
        if provider.listing_owner and provider.listing_owner == card.owned_by:
            return provider
    for provider in PROVIDERS.values():
        if provider.identifying_path:
            status, body = await _get(settings, provider.identifying_path, timeout)
            if status == 200 and b'"version"' in body:
                return provider
    return next(provider for provider in PROVIDERS.values() if provider.has_clones)


async def _get(settings: schema.Upstream, path: str, timeout: float) -> tuple[int, bytes]:
    server = Server(settings, timeout)
    key = read_secret(settings.key_file) if settings.key_file else None
    try:
        async with asyncio.timeout(timeout):
            return await Upstream(settings, server, key).get(path)
    except TimeoutError:
        raise ListingError(f"it did not answer within {timeout:g} s") from None
    except httpx.HTTPError as error:
        raise ListingError(str(error)) from None
    finally:
        server.origin.close()
