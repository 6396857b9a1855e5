"""Accepts an OpenID provider's access tokens as credentials of the inference API and `/mcp`.

This is apart from `access_tokens`, which the admin API uses, so that only a gateway with a `jwt`
block imports joserfc.
"""

import logging
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec import structs

from fairgate.infra.config.schema.identity import Jwt
from fairgate.infra.store import Database
from fairgate.tenancy.callers import Credential, find_key_credential
from fairgate.tenancy.identity.access_tokens import (
    KeySettings,
    TokenKey,
    find_token_key,
    place_token_key,
)
from fairgate.tenancy.identity.people import bind, find_person
from fairgate.tenancy.identity.provider import OpenIdProvider
from fairgate.tenancy.identity.signatures import Claims, Refused
from fairgate.tenancy.key_cache import Finder
from fairgate.tenancy.rows import find_row

# Each reason is logged once in this time, so that a flood of bad tokens cannot fill the log.
LOG_INTERVAL = 10.0

# A team that another organisation created through the API is not the one that the file means.
_ORG_OF_TEAM = (
    "SELECT t.org FROM teams t JOIN orgs o ON o.name = t.org"
    " WHERE t.name = $1 AND t.declared AND COALESCE(t.disabled_ms, o.disabled_ms) IS NULL"
    " AND ($2 = '' OR EXISTS"
    " (SELECT 1 FROM projects WHERE team = $1 AND name = $2 AND disabled_ms IS NULL))"
)

log = logging.getLogger("fairgate.identity")


class TokenVerifier:
    """Verifies tokens under one `jwt` block, and finds or creates their keys."""

    def __init__(self, db: Database, settings: Jwt, earlier: "TokenVerifier | None") -> None:
        self.settings = settings
        # A reload while the provider is down must not lose its keys.
        same = earlier is not None and _provider_settings(earlier.settings) == _provider_settings(
            settings
        )
        self.provider: OpenIdProvider = (
            earlier.provider if earlier and same else OpenIdProvider(*_provider_settings(settings))
        )
        self._db = db
        self._audiences = {settings.audience, settings.resource_url or settings.audience}
        self._logged: dict[str, float] = {}

    async def verify(self, token: str) -> Finder | None:
        """Checks a token, and returns the function that looks up its key; None if refused."""
        settings = self.settings
        try:
            claims = await self.provider.verify(
                token, self._audiences, settings.type, settings.clock_skew
            )
            return partial(self._find, claims, self._key_settings(claims))
        except Refused as reason:
            self._log(reason)
            return None

    def _key_settings(self, claims: Claims) -> KeySettings:
        jwt = self.settings
        for entry in jwt.map:
            if claims.holds(entry.claim or jwt.groups_claim, entry.value):
                return KeySettings(entry.team, entry.project, jwt.rpm, jwt.tpm, jwt.max_inflight)
        raise Refused("it matches no map block")

    async def _find(self, claims: Claims, wanted: KeySettings) -> Credential | None:
        try:
            key = await self._key(claims, wanted)
            found = await find_key_credential(self._db, key.id, wanted.team, wanted.project)
            if found is None:
                raise Refused(f"its key {key.id} is revoked")
        except Refused as reason:
            self._log(reason)
            return None
        return structs.replace(found, deadline=claims.deadline)

    async def _key(self, claims: Claims, wanted: KeySettings) -> TokenKey:
        """Finds the person's key. It writes only when they are new, or have moved."""
        db, who = self._db, (claims.issuer, claims.subject)
        org = await find_row(db, _ORG_OF_TEAM, wanted.team, wanted.project or "")
        if org is None:
            path = "/".join(filter(None, (wanted.team, wanted.project)))
            raise Refused(f"it maps to {path}, which is disabled or does not exist")
        person = await find_person(db, "jwt", *who)
        key = await find_token_key(db, person.user_id) if person.user_id else None
        if not person.disabled and not (key and (key.revoked or key.settings == wanted)):
            async with db.transaction() as store:
                await store.lock("changes")
                person = await bind(store, "jwt", *who, claims.name(self.settings.username_claim))
                if person.user_id and not person.disabled:
                    key = await place_token_key(store, person.user_id, org[0], wanted)
        if key is None or person.disabled:
            raise Refused("its user is disabled")
        return key

    def _log(self, reason: Refused) -> None:
        now = monotonic()
        self._logged = {text: ends for text, ends in self._logged.items() if ends > now}
        if str(reason) not in self._logged:
            self._logged[str(reason)] = now + LOG_INTERVAL
            log.info("an access token was refused: %s", reason)


def _provider_settings(jwt: Jwt) -> tuple[str, Path | None, float, str | None]:
    return jwt.issuer, jwt.ca_file, jwt.min_refresh, jwt.jwks_url
