"""What is reported to the audit log."""

from msgspec import Struct

from fairgate.wire.admin.reports import AuditKind

# Stands where an entry must not hold the real value.
WITHHELD = "[withheld]"
PRUNED = "audit.pruned"


class Event(Struct, frozen=True, kw_only=True):
    """Entries cannot be erased, so nothing here may hold a secret, a prompt or a person's name.

    `address` is the exception: the entry gets a random id in its place.
    """

    kind: AuditKind
    action: str
    actor: str
    change: str = ""  # what an admin request came to, such as "key.rotated"
    target: str = ""
    org: str = ""
    team: str = ""
    request_id: str = ""
    address: str = ""
    status: int = 0
    detail: object = None  # anything that JSON can hold


def own_event(action: str, detail: object = None) -> Event:
    """Something that the gateway did by itself."""
    return Event(kind="system", action=action, actor="gateway", detail=detail)
