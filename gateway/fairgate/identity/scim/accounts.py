"""The gateway's user behind a provisioned one. The caller holds the lock "changes"."""

from fairgate.identity.people import hand_over, runs_the_gateway, user_name, user_named
from fairgate.store import Session
from fairgate.tenancy.rows import find_row
from fairgate.tenancy.users import insert_user, shut_out
from fairgate.wire.errors import ApiError

_STATE = "SELECT disabled_ms IS NOT NULL, deprovisioned FROM users WHERE id = $1"
# Both users are signed in to at one provider, and so by two accounts.
_SIGNS_IN = (
    "SELECT 1 FROM identities a JOIN identities b ON b.issuer = a.issuer AND b.source = a.source"
    " WHERE a.user_id = $1 AND b.user_id = $2 AND a.source = 'sso'"
)


async def adopt(store: Session, name: str, former_id: str | None) -> str:
    """The user of this name. `former_id` is the one that the resource had before a rename."""
    name = user_name(name)
    user_id = await user_named(store, name) or (await insert_user(store, "scim", name)).id
    if user_id == former_id:
        return user_id
    if await _state(store, user_id) == "deprovisioned":
        # A leaver's name has been given out again, and their account at the provider is gone.
        await store.execute("DELETE FROM identities WHERE user_id = $1", user_id)
    if former_id:
        await _succeed(store, former_id, user_id)
    return user_id


async def set_active(store: Session, user_id: str, *, active: bool) -> str:
    """Returns the user's state. What an administrator has disabled stays disabled."""
    state = await _state(store, user_id)
    if state == "enabled" and not active:
        await shut_out(store, user_id, deprovisioned=True)
        return "deprovisioned"
    if state == "deprovisioned" and active:
        query = "UPDATE users SET disabled_ms = NULL, deprovisioned = FALSE WHERE id = $1"
        await store.execute(query, user_id)
        return "enabled"
    return state


async def _succeed(store: Session, former_id: str, user_id: str) -> None:
    """It is the same person, so a new name sheds neither a ban nor a budget."""
    if await store.fetch(_SIGNS_IN, user_id, former_id) or await runs_the_gateway(store, user_id):
        raise ApiError(409, "uniqueness", "Somebody else uses the gateway's user of this name.")
    if await _state(store, former_id) == "disabled":
        await shut_out(store, user_id, deprovisioned=False)
    await hand_over(store, former_id, user_id, sso=True)
    await set_active(store, former_id, active=False)


async def _state(store: Session, user_id: str) -> str:
    disabled, deprovisioned = await find_row(store, _STATE, user_id) or (True, False)
    return "deprovisioned" if deprovisioned else "disabled" if disabled else "enabled"
