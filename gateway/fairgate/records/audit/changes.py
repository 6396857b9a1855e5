"""Makes an administrative change in one transaction with its audit entry."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar

from msgspec import Struct, structs

from fairgate.infra.store.database import Database, Session
from fairgate.records.audit.appending import append, draft
from fairgate.records.audit.events import Event


class Change(Struct):
    """A change in progress. The caller sets `before` and `after` to what an `Event` may hold.

    `org` and `team` say whose admins see the entry. A request knows them already.
    """

    session: Session
    before: object = None
    after: object = None
    org: str = ""
    team: str = ""


class Cause(Struct):
    """The admin request behind a change. `event` makes its entry, with details added."""

    event: Callable[[dict[str, object]], Event]
    recorded: bool = False


# Set while a request is handled, so that the code between it and its change need not pass it on.
cause: ContextVar[Cause | None] = ContextVar("cause", default=None)


@asynccontextmanager
async def change(db: Database, *, actor: str, action: str, target: str) -> AsyncIterator[Change]:
    """A transaction that commits together with its audit entry, unless `before` equals `after`.

    Changes run one at a time across all processes, so what a block has read stays true until it
    commits.
    """
    request = cause.get()
    async with db.transaction() as session:
        await session.lock("changes")
        made = Change(session)
        yield made
        if made.before == made.after:
            return
        states = {"before": made.before, "after": made.after}
        if request is None:
            event = Event(kind="system", action=action, actor=actor, target=target, detail=states)
        else:
            event = structs.replace(request.event({"subject": target} | states), change=action)
        if made.org:
            event = structs.replace(event, org=made.org, team=made.team)
        await append(session, [draft(event)])
    if request is not None:
        request.recorded = True
