-- Times are Unix milliseconds throughout. Lists are JSON arrays.
CREATE TABLE orgs (
    name        TEXT NOT NULL PRIMARY KEY,
    disabled_ms BIGINT
);

CREATE TABLE teams (
    name        TEXT NOT NULL PRIMARY KEY,
    org         TEXT NOT NULL REFERENCES orgs (name),
    declared    BOOLEAN NOT NULL DEFAULT FALSE,  -- some configuration has named it
    models      TEXT NOT NULL DEFAULT '[]',
    disabled_ms BIGINT
);

CREATE INDEX teams_by_org ON teams (org, name);

CREATE TABLE projects (
    team        TEXT NOT NULL REFERENCES teams (name),
    name        TEXT NOT NULL,
    disabled_ms BIGINT,
    PRIMARY KEY (team, name)
);

-- The only place for a person's name. Everything else holds the id.
CREATE TABLE users (
    id          TEXT NOT NULL PRIMARY KEY,
    name        TEXT NOT NULL UNIQUE,
    created_by  TEXT NOT NULL,
    created_ms  BIGINT NOT NULL,
    disabled_ms BIGINT
);

-- At most one of org and team is not empty, so a team's roles follow it when it moves.
CREATE TABLE roles (
    user_id TEXT NOT NULL REFERENCES users (id),
    role    TEXT NOT NULL,
    org     TEXT NOT NULL,
    team    TEXT NOT NULL,
    PRIMARY KEY (user_id, role, org, team)
);

CREATE TABLE admin_tokens (
    id            TEXT NOT NULL PRIMARY KEY,
    user_id       TEXT NOT NULL REFERENCES users (id),
    name          TEXT NOT NULL,
    prefix        TEXT NOT NULL,
    secret_sha256 TEXT NOT NULL UNIQUE,
    created_ms    BIGINT NOT NULL,
    revoked_ms    BIGINT
);

CREATE INDEX admin_tokens_by_user ON admin_tokens (user_id, id);

CREATE TABLE api_keys (
    id           TEXT NOT NULL PRIMARY KEY,
    team         TEXT NOT NULL REFERENCES teams (name),
    project      TEXT,
    owner_id     TEXT REFERENCES users (id),
    name         TEXT NOT NULL,
    prefix       TEXT NOT NULL,
    class        TEXT NOT NULL,
    rpm          BIGINT NOT NULL,
    tpm          BIGINT NOT NULL,
    max_inflight BIGINT NOT NULL,
    tags         TEXT NOT NULL,
    policy       TEXT,
    guardrails   TEXT NOT NULL DEFAULT '[]',
    created_ms   BIGINT NOT NULL,
    expires_ms   BIGINT,
    revoked_ms   BIGINT,
    FOREIGN KEY (team, project) REFERENCES projects (team, name)
);

CREATE INDEX api_keys_by_team ON api_keys (team, id);
CREATE INDEX api_keys_by_owner ON api_keys (owner_id, id);

-- A key has one current secret. The others are on their way to Vault, or have been replaced.
CREATE TABLE key_secrets (
    sha256     TEXT NOT NULL PRIMARY KEY,
    key_id     TEXT NOT NULL REFERENCES api_keys (id),
    state      TEXT NOT NULL CHECK (state IN ('staged', 'current', 'replaced')),
    expires_ms BIGINT
);

CREATE INDEX key_secrets_by_key ON key_secrets (key_id);

CREATE TABLE key_schedules (
    key_id           TEXT NOT NULL PRIMARY KEY REFERENCES api_keys (id),
    target           TEXT NOT NULL UNIQUE,
    every_ms         BIGINT NOT NULL,
    grace_ms         BIGINT NOT NULL,
    delivered_ms     BIGINT,  -- null while the target may lack the current secret
    claimed_until_ms BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE allowlists (
    kind  TEXT NOT NULL,
    name  TEXT NOT NULL,
    cidrs TEXT NOT NULL,
    PRIMARY KEY (kind, name)
);
