-- docs/audit.md says how `hash` follows from the other columns and the entry before.
CREATE TABLE audit_entries (
    seq        /*sqlite INTEGER*/ /*postgres BIGINT*/ NOT NULL PRIMARY KEY,
    time_ms    BIGINT NOT NULL,
    kind       TEXT NOT NULL,
    action     TEXT NOT NULL,
    change     TEXT NOT NULL,
    actor      TEXT NOT NULL,
    target     TEXT NOT NULL,
    org        TEXT NOT NULL,
    team       TEXT NOT NULL,
    request_id TEXT NOT NULL,
    address_id TEXT NOT NULL,
    status     BIGINT NOT NULL,
    detail     TEXT NOT NULL,
    hash       TEXT NOT NULL
);

CREATE INDEX audit_entries_by_kind ON audit_entries (kind, seq);
CREATE INDEX audit_entries_by_org ON audit_entries (org, seq);

CREATE TABLE audit_checkpoints (
    seq       BIGINT NOT NULL PRIMARY KEY,
    hash      TEXT NOT NULL,
    previous  BIGINT NOT NULL,
    time_ms   BIGINT NOT NULL,
    key       TEXT NOT NULL,
    next_key  TEXT NOT NULL,
    signature TEXT NOT NULL
);

-- The only place for a client's address. Rows may be deleted: the chain holds just the id.
CREATE TABLE audit_addresses (
    id       TEXT NOT NULL PRIMARY KEY,
    actor    TEXT NOT NULL,
    address  TEXT NOT NULL,
    last_seq BIGINT NOT NULL,
    UNIQUE (actor, address)
);

-- One row. `configuration` is the last one recorded, redacted, to tell the next one's differences.
CREATE TABLE audit_state (
    pruned_through BIGINT NOT NULL,
    configuration  TEXT NOT NULL
);

INSERT INTO audit_state VALUES (0, '{}');

-- Rows never change, and go only when pruning has announced it. SQLite's REPLACE would skip the
-- triggers on DELETE, hence those on INSERT.
/*sqlite
CREATE TRIGGER audit_entries_stay BEFORE UPDATE ON audit_entries
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;

CREATE TRIGGER audit_entries_once BEFORE INSERT ON audit_entries
WHEN EXISTS (SELECT 1 FROM audit_entries WHERE seq = NEW.seq)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;

CREATE TRIGGER audit_entries_kept BEFORE DELETE ON audit_entries
WHEN NOT EXISTS (SELECT 1 FROM audit_state WHERE OLD.seq <= pruned_through)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;

CREATE TRIGGER audit_checkpoints_stay BEFORE UPDATE ON audit_checkpoints
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;

CREATE TRIGGER audit_checkpoints_once BEFORE INSERT ON audit_checkpoints
WHEN EXISTS (SELECT 1 FROM audit_checkpoints WHERE seq = NEW.seq)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;

CREATE TRIGGER audit_checkpoints_kept BEFORE DELETE ON audit_checkpoints
WHEN NOT EXISTS (SELECT 1 FROM audit_state WHERE OLD.seq <= pruned_through)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
*/

/*postgres
CREATE FUNCTION audit_append_only() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        IF EXISTS (SELECT 1 FROM audit_state WHERE OLD.seq <= pruned_through) THEN
            RETURN OLD;
        END IF;
    END IF;
    RAISE 'the audit log is append-only' USING ERRCODE = 'integrity_constraint_violation';
END $$;

CREATE TRIGGER audit_entries_stay BEFORE UPDATE OR TRUNCATE ON audit_entries
FOR EACH STATEMENT EXECUTE FUNCTION audit_append_only();

CREATE TRIGGER audit_entries_kept BEFORE DELETE ON audit_entries
FOR EACH ROW EXECUTE FUNCTION audit_append_only();

CREATE TRIGGER audit_checkpoints_stay BEFORE UPDATE OR TRUNCATE ON audit_checkpoints
FOR EACH STATEMENT EXECUTE FUNCTION audit_append_only();

CREATE TRIGGER audit_checkpoints_kept BEFORE DELETE ON audit_checkpoints
FOR EACH ROW EXECUTE FUNCTION audit_append_only();
*/
