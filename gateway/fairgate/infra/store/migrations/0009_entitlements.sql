-- needs: 7
-- Who may charge a tag's budgets. A tag that has a budget and no row here gets one when the budgets
-- are next read.
CREATE TABLE tag_entitlements (
    tag   TEXT NOT NULL PRIMARY KEY,
    orgs  TEXT NOT NULL,
    teams TEXT NOT NULL
);

-- A tag's budget counts only the use of those who are entitled, which scope_days cannot tell apart.
CREATE INDEX usage_days_by_tag ON usage_days (tag, day_ms) WHERE tag <> '';

-- Disabled teams whose name another organisation has taken. Their usage stays apart in reports.
CREATE TABLE former_teams (
    name TEXT NOT NULL,
    org  TEXT NOT NULL,
    PRIMARY KEY (name, org)
);
