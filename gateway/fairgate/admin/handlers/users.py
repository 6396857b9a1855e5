"""Users and their admin tokens.

Signing in by ticket, a person's ties to a provider, and their data.
"""

from datetime import datetime
from typing import ClassVar

from msgspec import Struct, structs

from fairgate.admin.calls import AdminCall, Backend, Page
from fairgate.admin.router import AdminRouter
from fairgate.infra.store import Database
from fairgate.tenancy import tokens, users
from fairgate.tenancy.access import EVERYWHERE, Permission, Principal, Scope
from fairgate.tenancy.identity.access_tokens import set_revoked
from fairgate.tenancy.identity.people import Identity, unbind
from fairgate.tenancy.identity.personal_data import Dossier, Erasure, compile_dossier, erase
from fairgate.tenancy.identity.scim.entitlements import reconcile
from fairgate.tenancy.key_records import Key
from fairgate.tenancy.rows import missing
from fairgate.tenancy.tokens import Token
from fairgate.tenancy.users import User, get_user
from fairgate.wire.errors import ApiError


class NewUser(Struct, frozen=True, forbid_unknown_fields=True):
    personal: ClassVar = ("name",)

    name: str


class UserPage(Struct):
    users: list[User]
    next: str | None


class NewToken(Struct, frozen=True, forbid_unknown_fields=True):
    personal: ClassVar = ("name",)

    name: str = ""


class CreatedToken(Token, frozen=True):
    """`token` is the secret, which is never shown again."""

    token: str


class TokenPage(Struct):
    tokens: list[Token]
    next: str | None


def add_user_routes(desk: AdminRouter, backend: Backend) -> None:
    db = backend.db

    @desk.route("GET /admin/whoami", Permission.READ_SELF, scoped=True)
    async def whoami(call: AdminCall) -> Principal:
        """Shows the caller and the roles that are in force."""
        return call.principal

    @desk.route("GET /admin/users", Permission.READ_USERS, scoped=True)
    async def list_users(call: AdminCall, query: Page) -> UserPage:
        """Lists users."""
        found = await users.list_users(db, call.reach, *query.window)
        return UserPage(*query.cut(found, lambda user: user.name))

    # A user without roles belongs nowhere, so the permission counts in any scope.
    @desk.route("POST /admin/users", Permission.CREATE_USERS, scoped=True, status=201)
    async def create_user(call: AdminCall, body: NewUser) -> User:
        """Creates a user. For a proxy admin, this also enables a disabled one."""
        known = await users.find_user(db, body.name)
        if known and known.disabled_at and call.may(EVERYWHERE, Permission.DISABLE_USERS):
            enabled = await users.enable_user(db, call.actor, known)
            if scim := backend.config().scim:
                await reconcile(db, scim, [known.id])
            return enabled
        return await users.create_user(db, call.actor, body.name)

    @desk.route("DELETE /admin/users/{user}", Permission.DISABLE_USERS)
    async def disable_user(call: AdminCall, user: str) -> User:
        """Disables a user, who loses their roles, tokens and keys."""
        person = await _permitted_user(db, call, user)
        with backend.authenticator.changing(lambda caller: caller.user_id == person.id):
            return await users.disable_user(db, call.actor, person)


def add_token_routes(desk: AdminRouter, db: Database) -> None:
    path = "/admin/users/{user}/tokens"

    @desk.route(f"GET {path}", Permission.MANAGE_TOKENS, scoped=True)
    async def list_tokens(call: AdminCall, user: str, query: Page) -> TokenPage:
        """Lists a user's admin tokens, without their secrets."""
        found = await tokens.list_tokens(db, await _permitted_user(db, call, user), *query.window)
        return TokenPage(*query.cut(found, lambda token: token.id))

    @desk.route(f"POST {path}", Permission.MANAGE_TOKENS, scoped=True, status=201)
    async def create_token(call: AdminCall, user: str, body: NewToken) -> CreatedToken:
        """Creates an admin token."""
        person = await _permitted_user(db, call, user)
        token, secret = await tokens.create_token(db, call.actor, person, body.name)
        return CreatedToken(**structs.asdict(token), token=secret)

    @desk.route(f"DELETE {path}/{{token_id}}", Permission.MANAGE_TOKENS, scoped=True)
    async def revoke_token(call: AdminCall, user: str, token_id: str) -> Token:
        """Revokes an admin token."""
        person = await _permitted_user(db, call, user)
        return await tokens.revoke_token(db, call.actor, person, token_id)


async def _permitted_user(db: Database, call: AdminCall, name: str) -> User:
    """A user may hold roles anywhere, so only they themselves and proxy roles have a say."""
    user = await users.find_user(db, name)
    call.require(Scope(owner_id=user.id if user else None))
    if user is None:
        raise missing("user", name)
    return user


class Ticket(Struct):
    """`ticket` is a secret, and good for one sign-in."""

    ticket: str
    expires_at: datetime


class Unbound(Struct):
    identities: list[Identity]


class Continuation(Struct, frozen=True):
    after: str | None = None


def add_people_routes(desk: AdminRouter, backend: Backend) -> None:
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
