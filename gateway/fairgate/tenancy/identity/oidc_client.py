"""The OpenID Connect client: the authorization code flow with PKCE, and token renewal."""

import logging
from typing import Any
from urllib.parse import quote_plus, urlencode

import msgspec
from msgspec import Struct

from fairgate.infra.config.schema.identity import Sso
from fairgate.tenancy.identity.logins import Login
from fairgate.tenancy.identity.provider import OpenIdProvider, ProviderDown
from fairgate.tenancy.identity.signatures import Claims, Refused
from fairgate.wire.errors import quoted

CLOCK_SKEW = 60.0
MIN_REFRESH = 10.0

log = logging.getLogger("fairgate.identity")


class TokenGrant(Struct, frozen=True):
    claims: Claims | None  # a renewal need not bring any
    refresh_token: str


class _Answer(Struct):
    id_token: str | None = None
    refresh_token: str | None = None
    error: str = ""


class RelyingParty:
    """Calls the provider. Methods raise `Refused` if it says no, else `ProviderDown`."""

    def __init__(self, settings: Sso, client_secret: str | None) -> None:
        self.provider = OpenIdProvider(settings.issuer, settings.ca_file, MIN_REFRESH)
        self._settings = settings
        self._client_secret = client_secret

    async def authorization_url(self, login: Login) -> str:
        settings = self._settings
        return _with_query(
            self._require_endpoint((await self.provider.endpoints()).authorization_endpoint),
            response_type="code",
            client_id=settings.client_id,
            redirect_uri=settings.redirect_url,
            scope=" ".join(settings.scopes),
            state=login.state,
            nonce=login.derive("nonce"),
            code_challenge=login.challenge,
            code_challenge_method="S256",
        )

    async def end_session_url(self) -> str | None:
        try:
            url = (await self.provider.endpoints()).end_session_endpoint
        except ProviderDown:
            return None
        return url and _with_query(url, client_id=self._settings.client_id)

    async def exchange(self, login: Login, code: str) -> tuple[Claims, str]:
        """Trades the code for the claims, and a refresh token if there is one."""
        grant = await self._grant(
            grant_type="authorization_code",
            code=code,
            redirect_uri=self._settings.redirect_url,
            code_verifier=login.derive("verifier"),
        )
        if grant.claims is None or grant.claims.get("nonce") != login.derive("nonce"):
            raise Refused("the ID token is missing, or belongs to another sign-in")
        return grant.claims, grant.refresh_token

    async def renew(self, refresh_token: str) -> TokenGrant:
        return await self._grant(grant_type="refresh_token", refresh_token=refresh_token)

    async def _grant(self, **form: str) -> TokenGrant:
        endpoints, client_id = await self.provider.endpoints(), self._settings.client_id
        options: dict[str, Any] = {"data": form}
        if self._client_secret is None:
            form["client_id"] = client_id
        elif "client_secret_basic" in endpoints.token_endpoint_auth_methods_supported:
            options["auth"] = (quote_plus(client_id), quote_plus(self._client_secret))
        else:
            form |= {"client_id": client_id, "client_secret": self._client_secret}
        try:
            url = self._require_endpoint(endpoints.token_endpoint)
            status, body = await self.provider.call("POST", url, **options)
            answer = msgspec.json.decode(body, type=_Answer)
            if status != 200 and answer.error != "invalid_grant":
                raise ValueError(f"HTTP {status}, {quoted(answer.error)}")
        except (ValueError, RecursionError) as error:
            log.warning("the provider %s gave no token: %s", self.provider.issuer, error)
            raise ProviderDown from None
        if status != 200:
            raise Refused("the provider refused the grant")
        if not answer.id_token:
            return TokenGrant(None, answer.refresh_token or "")
        claims = await self.provider.verify(answer.id_token, {client_id}, None, CLOCK_SKEW)
        if claims.get("azp") not in (None, client_id):
            raise Refused("the ID token was issued to another client")
        return TokenGrant(claims, answer.refresh_token or "")

    def _require_endpoint(self, endpoint: str | None) -> str:
        if endpoint is None:
            log.warning("the provider %s names no endpoints for signing in", self.provider.issuer)
            raise ProviderDown
        return endpoint


def _with_query(url: str, **query: str) -> str:
    return f"{url}{'&' if '?' in url else '?'}{urlencode(query)}"
