-- Amounts are decimal text, which both databases keep exactly.
CREATE TABLE budgets (
    kind            TEXT NOT NULL,
    name            TEXT NOT NULL,
    model           TEXT NOT NULL,  -- empty for all models
    unit            TEXT NOT NULL,
    period          TEXT NOT NULL,
    max_cost        TEXT NOT NULL,
    soft_limit      TEXT,
    increase        TEXT,
    increase_end_ms BIGINT,
    PRIMARY KEY (kind, name, model, unit)
);
