"""Accepts an OpenID provider's access tokens as credentials of the inference API and `/mcp`.

One key stands for all of a person's tokens. It is a row like any key's, without a secret, so
listings, budgets, allow-lists and reports need not know the difference.
"""

import logging
import secrets
from functools import partial
from pathlib import Path
from time import monotonic

from msgspec import Struct, structs

from fairgate.infra.config.schema.identity import Jwt
from fairgate.infra.store import Database, Session
from fairgate.records.audit.appending import append_event
from fairgate.records.audit.changes import change
from fairgate.records.audit.events import Event
from fairgate.tenancy.callers import Credential, find_key_credential
from fairgate.tenancy.credentials import JWT_KEY_PREFIX
from fairgate.tenancy.identity.people import bind, find_person
from fairgate.tenancy.identity.provider import OpenIdProvider
from fairgate.tenancy.identity.signatures import Claims, Refused
from fairgate.tenancy.key_cache import Finder
from fairgate.tenancy.key_records import Key, get_key
from fairgate.tenancy.revocation import STANDS_FOR_TOKENS
from fairgate.tenancy.rows import Source, find_row, now_ms
from fairgate.wire.errors import ApiError

_OF_USER = f"owner_id = $1 AND {STANDS_FOR_TOKENS}"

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


class KeySettings(Struct, frozen=True):
    """The team and limits that the `jwt` block gives a token's key."""

    team: str
    project: str | None
    rpm: int
    tpm: int
    max_inflight: int


class TokenKey(Struct, frozen=True):
    id: str
    revoked: bool
    settings: KeySettings


class AccessTokens:
    """Verifies tokens under one `jwt` block, and finds or creates their keys."""

    def __init__(self, db: Database, settings: Jwt, earlier: "AccessTokens | None") -> None:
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


async def find_token_key(source: Source, user_id: str) -> TokenKey | None:
    # Provisioning can merge two users, and then a revocation wins.
    row = await find_row(
        source,
        "SELECT id, revoked_ms, team, project, rpm, tpm, max_inflight FROM api_keys"
        f" WHERE {_OF_USER} ORDER BY revoked_ms IS NULL, id LIMIT 1",
        user_id,
    )
    return TokenKey(row[0], bool(row[1]), KeySettings(*row[2:])) if row else None


async def place_token_key(store: Session, user_id: str, org: str, wanted: KeySettings) -> TokenKey:
    """Creates the key, or moves it to where the person's token now belongs."""
    known = await find_token_key(store, user_id)
    if known and (known.revoked or known.settings == wanted):
        return known
    key_id = known.id if known else JWT_KEY_PREFIX + secrets.token_hex(12)
    await store.execute(
        "INSERT INTO api_keys (id, owner_id, created_ms, team, project, rpm, tpm, max_inflight,"
        " name, prefix, class, tags)"
        " VALUES ($1, $2, $3, $4, $5, $6, $7, $8, '', '', 'interactive', '[]')"
        " ON CONFLICT (id) DO UPDATE"
        " SET team = $4, project = $5, rpm = $6, tpm = $7, max_inflight = $8",
        *(key_id, user_id, now_ms(), *structs.astuple(wanted)),
    )
    event = Event(kind="auth", action="jwt.key_placed", actor=user_id, target=key_id, detail=wanted)
    event = structs.replace(event, org=org, team=wanted.team)
    await append_event(store, event)
    return TokenKey(key_id, False, wanted)


async def set_revoked(db: Database, actor: str, user_id: str, *, revoked: bool) -> Key:
    """Revokes or restores the key that stands for a user's access tokens."""
    action = "jwt.revoked" if revoked else "jwt.restored"
    async with change(db, actor=actor, action=action, target=user_id) as made:
        key = await find_token_key(made.session, user_id)
        if key is None:
            message = "This user has not used an access token yet. Disabling the user bars them."
            raise ApiError(404, "key_not_found", message)
        made.before, made.after = {"revoked": key.revoked}, {"revoked": revoked}
        if key.revoked != revoked:
            query = f"UPDATE api_keys SET revoked_ms = $2 WHERE {_OF_USER}"
            await made.session.execute(query, user_id, now_ms() if revoked else None)
        return await get_key(made.session, key.id)


def _provider_settings(jwt: Jwt) -> tuple[str, Path | None, float, str | None]:
    return jwt.issuer, jwt.ca_file, jwt.min_refresh, jwt.jwks_url
