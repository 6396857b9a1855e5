"""Asking a server which models it has."""

import asyncio

import httpx
import msgspec

from fairgate.config import schema
from fairgate.config.secrets import read_secret
from fairgate.upstreams.upstream import Server, Upstream


class DiscoveryError(Exception):
    def __init__(self, message: str, *, needs_key: bool = False) -> None:
        super().__init__(message)
        self.needs_key = needs_key


class ServedModel(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[ServedModel] | None  # Ollama sends null when it has none


async def served_models(settings: schema.Upstream, timeout: float) -> list[ServedModel]:
    server = Server(settings, timeout)
    key = read_secret(settings.key_file) if settings.key_file else None
    try:
        async with asyncio.timeout(timeout):
            status, body = await Upstream(settings, server, key).get("/v1/models")
    except TimeoutError:
        raise DiscoveryError(f"it did not answer within {timeout:g} s") from None
    except httpx.HTTPError as error:
        raise DiscoveryError(str(error)) from None
    finally:
        server.origin.close()
    if status in (401, 403):
        problem = "it refused the key" if settings.key_file else "it wants an API key"
        raise DiscoveryError(problem, needs_key=True)
    if status != 200:
        raise DiscoveryError(f"/v1/models answered {status}")
    try:
        return msgspec.json.decode(body, type=_Listing).data or []
    except (ValueError, RecursionError):
        raise DiscoveryError("/v1/models did not answer with a list of models") from None
