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
