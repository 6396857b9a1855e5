CREATE TABLE orgs (
    name TEXT NOT NULL PRIMARY KEY
);

CREATE TABLE teams (
    name TEXT NOT NULL PRIMARY KEY,
    org  TEXT NOT NULL REFERENCES orgs (name)
);

-- Times are Unix milliseconds throughout.
CREATE TABLE api_keys (
    id            TEXT NOT NULL PRIMARY KEY,
    team          TEXT NOT NULL REFERENCES teams (name),
    name          TEXT NOT NULL,
    prefix        TEXT NOT NULL,
    class         TEXT NOT NULL DEFAULT 'interactive',
    secret_sha256 TEXT NOT NULL UNIQUE,
    created_ms    BIGINT NOT NULL,
    revoked_ms    BIGINT
);

CREATE INDEX api_keys_by_team ON api_keys (team, id);
