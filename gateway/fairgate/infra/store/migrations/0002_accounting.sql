-- One row for each request. Names are copied in, so that history survives a team's move.
-- The only index starts with the time: inserts append to it, reports read a range of it, and it
-- recognises a replayed record. Wide columns come first, which saves PostgreSQL's padding.
CREATE TABLE usage_records (
    time_ms            BIGINT NOT NULL,
    cost               BIGINT NOT NULL,  -- in 10^-12 of the unit
    share_usage        DOUBLE PRECISION NOT NULL,
    prompt_tokens      INTEGER NOT NULL,
    completion_tokens  INTEGER NOT NULL,
    cached_tokens      INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    latency_ms         INTEGER NOT NULL,
    priority           INTEGER NOT NULL,
    status             SMALLINT NOT NULL,
    borrowed           BOOLEAN NOT NULL,
    stream             BOOLEAN NOT NULL,
    estimated          BOOLEAN NOT NULL,
    id                 TEXT NOT NULL,
    org                TEXT NOT NULL,
    team               TEXT NOT NULL,
    project            TEXT NOT NULL,
    key_id             TEXT NOT NULL,
    model              TEXT NOT NULL,
    pool               TEXT NOT NULL,
    upstream           TEXT NOT NULL,
    route              TEXT NOT NULL,
    unit               TEXT NOT NULL,
    user_id            TEXT NOT NULL,
    tags               TEXT NOT NULL,  -- sorted, with commas between
    PRIMARY KEY (time_ms, id)
) /*sqlite WITHOUT ROWID */;

-- Records before this midnight may have been deleted, so none is taken any more. Always one row.
CREATE TABLE usage_horizon (
    time_ms BIGINT NOT NULL PRIMARY KEY
);
INSERT INTO usage_horizon VALUES (0);

-- Daily totals for reports. A request is in one row for each of its tags, and "counts" in one.
-- The cost is cost_high * 2^32 + cost_low. "unpriced" requests used tokens and cost nothing.
CREATE TABLE usage_days (
    day_ms            BIGINT NOT NULL,
    requests          BIGINT NOT NULL,
    prompt_tokens     BIGINT NOT NULL,
    completion_tokens BIGINT NOT NULL,
    cached_tokens     BIGINT NOT NULL,
    estimated         BIGINT NOT NULL,
    unpriced          BIGINT NOT NULL,
    cost_high         BIGINT NOT NULL,
    cost_low          BIGINT NOT NULL,
    borrowed          BOOLEAN NOT NULL,
    counts            BOOLEAN NOT NULL,
    org               TEXT NOT NULL,
    team              TEXT NOT NULL,
    project           TEXT NOT NULL,
    key_id            TEXT NOT NULL,
    user_id           TEXT NOT NULL,
    model             TEXT NOT NULL,
    pool              TEXT NOT NULL,
    unit              TEXT NOT NULL,
    tag               TEXT NOT NULL,
    PRIMARY KEY (day_ms, org, team, project, key_id, user_id, model, pool, unit, tag, borrowed, counts)
) /*sqlite WITHOUT ROWID */;

-- The same totals for each scope that a budget can have.
CREATE TABLE scope_days (
    day_ms            BIGINT NOT NULL,
    requests          BIGINT NOT NULL,
    prompt_tokens     BIGINT NOT NULL,
    completion_tokens BIGINT NOT NULL,
    cached_tokens     BIGINT NOT NULL,
    estimated         BIGINT NOT NULL,
    unpriced          BIGINT NOT NULL,
    cost_high         BIGINT NOT NULL,
    cost_low          BIGINT NOT NULL,
    kind              TEXT NOT NULL,
    name              TEXT NOT NULL,
    model             TEXT NOT NULL,
    unit              TEXT NOT NULL,
    PRIMARY KEY (kind, name, day_ms, model, unit)
) /*sqlite WITHOUT ROWID */;

CREATE INDEX scope_days_by_day ON scope_days (kind, day_ms);

-- Fair-share usage, decayed to as_of_ms.
CREATE TABLE share_usage (
    pool     TEXT NOT NULL,
    org      TEXT NOT NULL,
    team     TEXT NOT NULL,
    key_id   TEXT NOT NULL,
    amount   DOUBLE PRECISION NOT NULL,
    as_of_ms BIGINT NOT NULL,
    PRIMARY KEY (pool, org, team, key_id)
) /*sqlite WITHOUT ROWID */;
