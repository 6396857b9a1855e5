"""Creating, listing and revoking virtual keys."""

from msgspec import to_builtins
from sanic import HTTPResponse

from fairgate.admin.desk import AdminCall, Desk, Permission
from fairgate.tenancy.authenticator import Authenticator
from fairgate.tenancy.keys import Keys, NewKey
from fairgate.web.responses import json_response
from fairgate.wire.errors import invalid

MAX_PAGE = 1000


def add_key_routes(desk: Desk, keys: Keys, authenticator: Authenticator) -> None:
    @desk.route("POST", "/admin/keys", Permission.WRITE_KEYS)
    async def create_key(call: AdminCall) -> HTTPResponse:
        key, secret = await keys.create(call.actor, await call.body(NewKey))
        return json_response({"id": key.id, "key": secret, **to_builtins(key)}, 201)

    @desk.route("GET", "/admin/keys", Permission.READ_KEYS)
    async def list_keys(call: AdminCall) -> HTTPResponse:
        team, after, limit = call.query("team", "after", "limit")
        size = _page_size(limit)
        found = await keys.list(team=team, after=after, limit=size + 1)
        more = len(found) > size
        return json_response({"keys": found[:size], "next": found[size - 1].id if more else None})

    @desk.route("DELETE", "/admin/keys/<key_id>", Permission.WRITE_KEYS)
    async def revoke_key(call: AdminCall, key_id: str) -> HTTPResponse:
        try:
            return json_response(await keys.revoke(call.actor, key_id))
        finally:
            # Also when the caller left: the revocation may have been committed all the same.
            authenticator.forget(key_id)


def _page_size(text: str | None) -> int:
    if text is None:
        return MAX_PAGE
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= MAX_PAGE):
        raise invalid("limit", f"'limit' must be an integer from 1 to {MAX_PAGE}.")
    return int(text)
