-- Every alert that was raised. A row outlives its deliveries, so that its key is not raised again.
CREATE TABLE alerts (
    key       TEXT NOT NULL PRIMARY KEY,
    kind      TEXT NOT NULL,
    subject   TEXT NOT NULL,
    details   TEXT NOT NULL,  -- a JSON object
    raised_ms BIGINT NOT NULL
);

CREATE INDEX alerts_by_time ON alerts (raised_ms);

-- What is still to be sent. A claim counts an attempt and moves due_ms to the end of its lease.
CREATE TABLE alert_deliveries (
    key      TEXT NOT NULL REFERENCES alerts (key) ON DELETE CASCADE,
    channel  TEXT NOT NULL,
    due_ms   BIGINT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    settled  TEXT NOT NULL DEFAULT '',  -- recipients that need no further attempt, between spaces
    PRIMARY KEY (key, channel)
);

CREATE INDEX alert_deliveries_by_due ON alert_deliveries (channel, due_ms);
