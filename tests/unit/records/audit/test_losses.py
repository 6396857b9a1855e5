from fairgate.records.audit import log as audit_log
from fairgate.records.audit.events import Event


def test_lost_findings_are_also_counted_apart(monkeypatch):
    monkeypatch.setattr(audit_log, "MAX_WAITING", 0)
    log = audit_log.AuditLog(db=None)
    for kind in ("guardrail", "tool", "guardrail"):
        log.note(Event(kind=kind, action="x", actor="key"))
    assert (log.dropped, log.dropped_findings) == (3, 2)
