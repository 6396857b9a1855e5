-- A team without a row may call no tool.
CREATE TABLE team_tools (
    team     TEXT NOT NULL PRIMARY KEY REFERENCES teams (name),
    patterns TEXT NOT NULL
);

-- What each server offered when it was last asked: {tool: {member: SHA-256}}.
CREATE TABLE tool_digests (
    server  TEXT NOT NULL PRIMARY KEY,
    digests TEXT NOT NULL
);
