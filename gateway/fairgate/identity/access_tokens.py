"""A provider's access tokens as credentials of the inference API and `/mcp`."""

import logging
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec import structs

from fairgate.config.schema.identity import Jwt
from fairgate.identity.people import bind, find_person
from fairgate.identity.provider import Provider
from fairgate.identity.signatures import Claims, Refused
from fairgate.identity.token_keys import Terms, TokenKey, find_token_key, place_token_key
from fairgate.store import Database
from fairgate.tenancy.callers import Credential, find_key_credential
from fairgate.tenancy.key_cache import Finder
from fairgate.tenancy.rows import find_row

# Each reason is logged once in this time, so that a flood of bad tokens cannot fill the log.
QUIET_SECONDS = 10.0

# A team that another organisation created through the API is not the one that the file means.
_PLACE = (
    "SELECT t.org FROM teams t JOIN orgs o ON o.name = t.org"
    " WHERE t.name = $1 AND t.declared AND COALESCE(t.disabled_ms, o.disabled_ms) IS NULL"
    " AND ($2 = '' OR EXISTS"
    " (SELECT 1 FROM projects WHERE team = $1 AND name = $2 AND disabled_ms IS NULL))"
)

log = logging.getLogger("fairgate.identity")


class AccessTokens:
    def __init__(self, db: Database, settings: Jwt, earlier: "AccessTokens | None") -> None:
        self.settings = settings
        # A reload while the provider is down must not lose its keys.
        same = earlier is not None and _reach(earlier.settings) == _reach(settings)
        self.provider: Provider = (
            earlier.provider if earlier and same else Provider(*_reach(settings))
        )
        self._db = db
        self._audiences = {settings.audience, settings.resource_url or settings.audience}
        self._logged: dict[str, float] = {}

    async def verify(self, token: str) -> Finder | None:
        """None for a token that is refused. Whether its holder is welcome, the store says."""
        settings = self.settings
        try:
            claims = await self.provider.verify(
                token, self._audiences, settings.type, settings.clock_skew
            )
            return partial(self._find, claims, self._terms(claims))
        except Refused as reason:
            self._log(reason)
            return None

    def _terms(self, claims: Claims) -> Terms:
        jwt = self.settings
        for entry in jwt.map:
            if claims.holds(entry.claim or jwt.groups_claim, entry.value):
                return Terms(entry.team, entry.project, jwt.rpm, jwt.tpm, jwt.max_inflight)
        raise Refused("it matches no map block")

    async def _find(self, claims: Claims, terms: Terms) -> Credential | None:
        try:
            key = await self._key(claims, terms)
            found = await find_key_credential(self._db, key.id, terms.team, terms.project)
            if found is None:
                raise Refused(f"its key {key.id} is revoked")
        except Refused as reason:
            self._log(reason)
            return None
        return structs.replace(found, deadline=claims.deadline)

    async def _key(self, claims: Claims, terms: Terms) -> TokenKey:
        """Writes only when the person is new, or has moved."""
        db, who = self._db, (claims.issuer, claims.subject)
        place = await find_row(db, _PLACE, terms.team, terms.project or "")
        if place is None:
            path = "/".join(filter(None, (terms.team, terms.project)))
            raise Refused(f"it maps to {path}, which is disabled or does not exist")
        person = await find_person(db, "jwt", *who)
        key = await find_token_key(db, person.user_id) if person.user_id else None
        if not person.barred and not (key and (key.revoked or key.terms == terms)):
            async with db.transaction() as store:
                await store.lock("changes")
                person = await bind(store, "jwt", *who, claims.name(self.settings.username_claim))
                if person.user_id and not person.barred:
                    key = await place_token_key(store, person.user_id, place[0], terms)
        if key is None or person.barred:
            raise Refused("its user is disabled")
        return key

    def _log(self, reason: Refused) -> None:
        now = monotonic()
        self._logged = {text: ends for text, ends in self._logged.items() if ends > now}
        if str(reason) not in self._logged:
            self._logged[str(reason)] = now + QUIET_SECONDS
            log.info("an access token was refused: %s", reason)


def _reach(jwt: Jwt) -> tuple[str, Path | None, float, str | None]:
    return jwt.issuer, jwt.ca_file, jwt.min_refresh, jwt.jwks_url
