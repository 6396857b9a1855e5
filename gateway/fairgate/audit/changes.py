"""The one way to make an administrative change."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from fairgate.store.database import Database, Session

log = logging.getLogger("fairgate.changes")


class Change(msgspec.Struct):
    """The caller sets `before` and `after` to JSON-encodable values that hold no secret."""

    session: Session
    before: object = None
    after: object = None


@asynccontextmanager
async def change(db: Database, *, actor: str, action: str, target: str) -> AsyncIterator[Change]:
    """A transaction that is logged once it has committed, unless `before` equals `after`.

    Changes run one at a time across all processes, so what a block has read stays true until it
    commits.
    """
    async with db.transaction() as session:
        await session.lock("changes")
        made = Change(session)
        yield made
        who = {"actor": actor, "action": action, "target": target}
        entry = msgspec.json.encode(who | {"before": made.before, "after": made.after})
    if made.before != made.after:
        log.info("change %s", entry.decode())
