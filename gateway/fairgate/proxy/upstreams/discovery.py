"""Asking a server which models it has."""

import asyncio

import httpx

from fairgate.infra.config import schema
from fairgate.infra.config.secrets import read_secret
from fairgate.proxy.upstreams.kinds import LISTINGS, ModelCard, read_listing
from fairgate.proxy.upstreams.upstream import Server, Upstream


class DiscoveryError(Exception):
    def __init__(self, message: str, *, needs_key: bool = False) -> None:
        super().__init__(message)
        self.needs_key = needs_key


async def served_models(settings: schema.Upstream, timeout: float) -> list[ModelCard]:
    path = LISTINGS[settings.kind]
    status, body = await _get(settings, path, timeout)
    if status in (401, 403):
        problem = "it refused the key" if settings.key_file else "it wants an API key"
        raise DiscoveryError(problem, needs_key=True)
    if status != 200:
        raise DiscoveryError(f"{path} answered {status}")
    if (cards := read_listing(body)) is None:
        raise DiscoveryError(f"{path} did not answer with a list of models")
    return cards


async def is_ollama(settings: schema.Upstream, timeout: float) -> bool:
    """It copies OpenAI's API too, but only its own reports a full context instead of trimming."""
    status, body = await _get(settings, "/api/version", timeout)
    return status == 200 and b'"version"' in body


async def _get(settings: schema.Upstream, path: str, timeout: float) -> tuple[int, bytes]:
    server = Server(settings, timeout)
    key = read_secret(settings.key_file) if settings.key_file else None
    try:
        async with asyncio.timeout(timeout):
            return await Upstream(settings, server, key).get(path)
    except TimeoutError:
        raise DiscoveryError(f"it did not answer within {timeout:g} s") from None
    except httpx.HTTPError as error:
        raise DiscoveryError(str(error)) from None
    finally:
        server.origin.close()
