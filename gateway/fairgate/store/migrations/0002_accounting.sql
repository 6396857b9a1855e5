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
    PRIMARY KEY (time_ms, id)
) /*sqlite WITHOUT ROWID */;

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
