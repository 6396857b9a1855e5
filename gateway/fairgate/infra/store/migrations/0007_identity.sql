-- A browser's session, or the ticket that becomes one. It stands on one of three things: an admin
-- token (token_id), the master key (master_proof), or a sign-in at a provider (issuer).
CREATE TABLE sessions (
    sha256          TEXT NOT NULL PRIMARY KEY,
    is_ticket       BOOLEAN NOT NULL,
    actor           TEXT NOT NULL,  -- a user's id, or "master"
    token_id        TEXT NOT NULL DEFAULT '',
    master_proof    TEXT NOT NULL DEFAULT '',
    issuer          TEXT NOT NULL DEFAULT '',
    created_ms      BIGINT NOT NULL,
    expires_ms      BIGINT NOT NULL,
    renewal         TEXT NOT NULL DEFAULT '',  -- a refresh token, sealed with the cookie's value
    recheck_ms      BIGINT NOT NULL DEFAULT 0,
    claims_until_ms BIGINT NOT NULL DEFAULT 0
);

CREATE INDEX sessions_by_actor ON sessions (actor, is_ticket, created_ms);
CREATE INDEX sessions_by_expiry ON sessions (expires_ms);

-- The sign-ins that have come back from the provider, until they would have expired anyway.
CREATE TABLE used_states (
    sha256     TEXT NOT NULL PRIMARY KEY,
    expires_ms BIGINT NOT NULL
);

CREATE INDEX used_states_by_expiry ON used_states (expires_ms);

-- Who a provider's subject is. `source` is "jwt" or "sso": some providers give each its own.
CREATE TABLE identities (
    issuer     TEXT NOT NULL,
    subject    TEXT NOT NULL,
    source     TEXT NOT NULL,
    user_id    TEXT NOT NULL REFERENCES users (id),
    created_ms BIGINT NOT NULL,
    PRIMARY KEY (issuer, subject, source)
);

CREATE INDEX identities_by_user ON identities (user_id);

-- The role blocks that a person's claims matched when the provider was last heard.
CREATE TABLE claimed_roles (
    user_id TEXT NOT NULL REFERENCES users (id),
    claim   TEXT NOT NULL,
    value   TEXT NOT NULL,
    role    TEXT NOT NULL,
    org     TEXT NOT NULL,
    team    TEXT NOT NULL,
    PRIMARY KEY (user_id, claim, value, role, org, team)
);

-- A role lasts while either holds.
ALTER TABLE roles ADD COLUMN by_hand BOOLEAN NOT NULL DEFAULT TRUE;
ALTER TABLE roles ADD COLUMN provisioned BOOLEAN NOT NULL DEFAULT FALSE;

-- Provisioning enables only those whom it has disabled itself.
ALTER TABLE users ADD COLUMN deprovisioned BOOLEAN NOT NULL DEFAULT FALSE;

CREATE INDEX users_by_lower_name ON users (LOWER(name));

-- `document` is the resource as JSON, without its id, meta, password and members.
CREATE TABLE scim_resources (
    id          TEXT NOT NULL PRIMARY KEY,
    kind        TEXT NOT NULL,  -- User or Group
    name_key    TEXT NOT NULL,  -- userName or displayName, as it is compared
    external_id TEXT NOT NULL,
    user_id     TEXT UNIQUE REFERENCES users (id),
    active      BOOLEAN NOT NULL,
    document    TEXT NOT NULL,
    created_ms  BIGINT NOT NULL,
    modified_ms BIGINT NOT NULL,
    version     BIGINT NOT NULL,
    UNIQUE (name_key, kind)
);

CREATE INDEX scim_resources_by_kind ON scim_resources (kind, id);
CREATE INDEX scim_resources_by_external_id ON scim_resources (external_id, kind);

CREATE TABLE scim_members (
    group_id  TEXT NOT NULL REFERENCES scim_resources (id) ON DELETE CASCADE,
    member_id TEXT NOT NULL,
    document  TEXT NOT NULL,
    PRIMARY KEY (group_id, member_id)
);

CREATE INDEX scim_members_by_member ON scim_members (member_id, group_id);
