"""Signing in by ticket, a person's ties to a provider, and their data."""

from datetime import datetime

from msgspec import Struct

from fairgate.admin.backend import Backend
from fairgate.admin.calls import AdminCall
from fairgate.admin.desk import Desk
from fairgate.identity.dossier import Dossier, compile_dossier
from fairgate.identity.erasure import Erasure, erase
from fairgate.identity.people import Identity, unbind
from fairgate.identity.token_keys import set_revoked
from fairgate.tenancy.access import Permission
from fairgate.tenancy.key_records import Key
from fairgate.tenancy.users import get_user
from fairgate.wire.errors import ApiError


class Ticket(Struct):
    """`ticket` is a secret, and good for one sign-in."""

    ticket: str
    expires_at: datetime


class Unbound(Struct):
    identities: list[Identity]


class Continuation(Struct, frozen=True):
    after: str | None = None


def add_people_routes(desk: Desk, backend: Backend) -> None:
    db, path = backend.db, "/admin/users/{user}"

    async def set_access(call: AdminCall, name: str, *, revoked: bool) -> Key:
        person = await get_user(db, name)
        with backend.authenticator.changing(lambda caller: caller.user_id == person.id):
            return await set_revoked(db, call.actor, person.id, revoked=revoked)

    @desk.route("POST /admin/tickets", Permission.READ_SELF, scoped=True, status=201)
    async def create_ticket(call: AdminCall) -> Ticket:
        """Creates a one-time ticket that signs a browser in with the caller's rights."""
        return Ticket(*await backend.sessions.issue_ticket(call.principal, call.bearer))

    @desk.route(f"DELETE {path}/jwt", Permission.DISABLE_USERS)
    async def revoke_access_tokens(call: AdminCall, user: str) -> Key:
        """Refuses a user's access tokens, future ones included. Their roles and keys stay."""
        return await set_access(call, user, revoked=True)

    @desk.route(f"PUT {path}/jwt", Permission.DISABLE_USERS)
    async def restore_access_tokens(call: AdminCall, user: str) -> Key:
        """Accepts a user's access tokens again."""
        return await set_access(call, user, revoked=False)

    @desk.route(f"DELETE {path}/identities", Permission.DISABLE_USERS)
    async def unbind_identities(call: AdminCall, user: str) -> Unbound:
        """Unties a user from their accounts at providers, so that a new account gets them."""
        person = await get_user(db, user)
        with backend.authenticator.changing(lambda caller: caller.user_id == person.id):
            return Unbound(await unbind(db, call.actor, person.id))

    @desk.route(f"GET {path}/export", Permission.PERSONAL_DATA, audited=True)
    async def export_user(call: AdminCall, user: str, query: Continuation) -> Dossier:
        """Gives everything that is held about a person."""
        return await compile_dossier(db, await get_user(db, user), query.after)

    @desk.route(f"POST {path}/erase", Permission.PERSONAL_DATA)
    async def erase_user(call: AdminCall, user: str) -> Erasure:
        """Disables a user and removes what names them, for good."""
        person = await get_user(db, user)
        if person.id == call.actor:
            message = "Another admin must erase you: this request would record your address anew."
            raise ApiError(409, "own_user", message)
        with backend.authenticator.changing(lambda caller: caller.user_id == person.id):
            return await erase(db, call.actor, person, backend.config())
