"""An OpenID provider: its endpoints and signing keys, fetched when needed and never too often."""

import asyncio
import logging
import ssl
from pathlib import Path
from time import monotonic
from typing import Any

import httpx
import msgspec
from msgspec import Struct, structs

from fairgate.infra.config.values import is_confidential, parse_url
from fairgate.infra.transport.adapter import read_bounded
from fairgate.records.alerts.failure import network_reason
from fairgate.tenancy.identity.signatures import Claims, KeyRing, UnknownKey, check_claims
from fairgate.wire.errors import ApiError, quoted

TIMEOUT = 5.0
MAX_ANSWER_BYTES = 1024 * 1024
# Between attempts while no keys are known yet.
RETRY_SECONDS = 2.0

log = logging.getLogger("fairgate.identity")


class ProviderDown(ApiError):
    def __init__(self) -> None:
        message = "The identity provider is not available. Try again shortly."
        super().__init__(503, "provider_unavailable", message, headers={"retry-after": "5"})


class Endpoints(Struct, frozen=True):
    issuer: str
    jwks_uri: str
    authorization_endpoint: str | None = None
    token_endpoint: str | None = None
    end_session_endpoint: str | None = None
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)


class OpenIdProvider:
    """Caches one issuer's discovery document and key set."""

    def __init__(
        self, issuer: str, ca_file: Path | None, min_refresh: float, jwks_url: str | None = None
    ) -> None:
        self.issuer = issuer
        self._ca_file = ca_file
        self._min_refresh = min_refresh
        self._jwks_url = jwks_url
        self._tls: ssl.SSLContext | None = None
        self._known: tuple[Endpoints, KeyRing] | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._next_fetch = 0.0

    async def endpoints(self) -> Endpoints:
        return (await self._require_keys())[0]

    async def verify(
        self, token: str, audiences: set[str], kind: str | None, skew: float
    ) -> Claims:
        """Checks a token's signature and claims. Raises `Refused` or `ProviderDown`."""
        try:
            claims = (await self._require_keys())[1].open(token, kind)
        except UnknownKey:
            await self.refresh()
            claims = (await self._require_keys())[1].open(token, kind)
        return check_claims(claims, self.issuer, audiences, skew)

    async def refresh(self) -> None:
        """Fetches the keys, at most once in `min_refresh`. After a failure the old ones stay."""
        if self._fetching is None and monotonic() >= self._next_fetch:
            # A task of its own, so that one client leaving does not fail the others who wait.
            self._fetching = asyncio.create_task(self._fetch())
        if self._fetching is not None:
            await asyncio.shield(self._fetching)

    async def call(self, method: str, url: str, **options: Any) -> tuple[int, bytes]:
        """Sends a request without following redirects. Raises ValueError with the reason."""
        try:
            if self._tls is None:
                self._tls = await asyncio.to_thread(
                    ssl.create_default_context, cafile=self._ca_file
                )
            headers = {"accept": "application/json", "accept-encoding": "identity"}
            client = httpx.AsyncClient(verify=self._tls, trust_env=False, headers=headers)
            async with (
                asyncio.timeout(TIMEOUT),
                client,
                client.stream(method, url, **options) as got,
            ):
                too_large = ValueError(f"{url} sent more than {MAX_ANSWER_BYTES} bytes")
                return got.status_code, await read_bounded(got, MAX_ANSWER_BYTES, too_large)
        except (TimeoutError, httpx.TimeoutException):
            raise ValueError(f"{url} did not answer within {TIMEOUT:g} s") from None
        except (httpx.HTTPError, OSError) as error:
            raise ValueError(f"{url}: {network_reason(error)}") from None

    async def _fetch(self) -> None:
        try:
            endpoints = await self._discover()
            self._known = endpoints, KeyRing(await self._get(endpoints.jwks_uri))
        except (ValueError, RecursionError) as error:
            log.warning("the provider %s cannot be used: %s", self.issuer, error)
        finally:
            self._fetching = None
            self._next_fetch = monotonic() + (self._min_refresh if self._known else RETRY_SECONDS)

    async def _require_keys(self) -> tuple[Endpoints, KeyRing]:
        if self._known is None:
            await self.refresh()
        if self._known is None:
            raise ProviderDown
        return self._known

    async def _discover(self) -> Endpoints:
        if self._jwks_url:
            return Endpoints(self.issuer, self._jwks_url)
        body = await self._get(f"{self.issuer.rstrip('/')}/.well-known/openid-configuration")
        found = msgspec.json.decode(body, type=Endpoints)
        if found.issuer != self.issuer:
            raise ValueError(f"it calls itself {quoted(found.issuer, 200)}; `issuer` must match")
        for url in structs.astuple(found)[1:5]:
            if url is not None and not self._is_safe(parse_url(url)):
                raise ValueError(f"its endpoint {quoted(url, 200)} is not https")
        return found

    def _is_safe(self, url: str) -> bool:
        return is_confidential(url) and (url[:6] == "https:" or self.issuer[:5] == "http:")

    async def _get(self, url: str) -> bytes:
        status, body = await self.call("GET", url)
        if status != 200:
            raise ValueError(f"{url} answered HTTP {status}")
        return body
