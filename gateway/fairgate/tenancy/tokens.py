"""Admin tokens: each stands for one user, with whatever roles they hold at the time."""

from datetime import datetime

from msgspec import Struct, structs

from fairgate.infra.store import Database
from fairgate.infra.store.database import Row
from fairgate.records.audit.changes import change
from fairgate.records.audit.events import WITHHELD
from fairgate.tenancy.access import Principal
from fairgate.tenancy.credentials import TOKEN_PREFIX, digest_of, new_secret, prefix_of
from fairgate.tenancy.roles import roles_of
from fairgate.tenancy.rows import (
    Where,
    check_label,
    find_row,
    missing,
    moment,
    moment_or_none,
    now_ms,
    ordered_id,
    too_many,
)
from fairgate.tenancy.users import User, check_enabled

MAX_TOKENS = 100

_COLUMNS = "id, user_id, name, prefix, created_ms"
_SELECT = f"SELECT {_COLUMNS}, revoked_ms FROM admin_tokens"


class Token(Struct, frozen=True):
    id: str
    user_id: str
    name: str
    prefix: str
    created_at: datetime
    revoked_at: datetime | None

    def for_the_log(self) -> "Token":
        return structs.replace(self, name=self.name and WITHHELD)


async def find_principal(db: Database, digest: bytes) -> Principal | None:
    row = await find_row(
        db,
        "SELECT u.id, u.name FROM admin_tokens t JOIN users u ON u.id = t.user_id"
        " WHERE t.secret_sha256 = $1 AND t.revoked_ms IS NULL AND u.disabled_ms IS NULL",
        digest.hex(),
    )
    if row is None:
        return None
    return Principal(row[0], row[1], tuple(await roles_of(db, row[0], in_force=True)))


async def list_tokens(db: Database, user: User, after: str | None, limit: int) -> list[Token]:
    where = Where()
    where.equal("user_id", user.id)
    return [_token(row) for row in await where.page(db, _SELECT, "id", after, limit)]


async def create_token(db: Database, actor: str, user: User, name: str) -> tuple[Token, str]:
    check_label("name", name)
    secret = new_secret(TOKEN_PREFIX)
    row = (ordered_id("tok"), user.id, name, prefix_of(secret), now_ms())
    async with change(db, actor=actor, action="token.created", target=row[0]) as made:
        await check_enabled(made.session, user)
        ((held,),) = await made.session.fetch(
            "SELECT COUNT(*) FROM admin_tokens WHERE user_id = $1 AND revoked_ms IS NULL", user.id
        )
        if held >= MAX_TOKENS:
            raise too_many(f"A user can hold at most {MAX_TOKENS} tokens. Revoke one first.")
        await made.session.execute(
            f"INSERT INTO admin_tokens ({_COLUMNS}, secret_sha256) VALUES ($1, $2, $3, $4, $5, $6)",
            *row,
            digest_of(secret).hex(),
        )
        token = _token((*row, None))
        made.after = token.for_the_log()
    return token, secret


async def revoke_token(db: Database, actor: str, user: User, token_id: str) -> Token:
    async with change(db, actor=actor, action="token.revoked", target=token_id) as made:
        query = f"{_SELECT} WHERE id = $1 AND user_id = $2"
        row = await find_row(made.session, query, token_id, user.id)
        if row is None:
            raise missing("token", token_id)
        token = _token(row)
        made.before = token.for_the_log()
        if token.revoked_at is None:
            now = now_ms()
            await made.session.execute(
                "UPDATE admin_tokens SET revoked_ms = $1 WHERE id = $2", now, token_id
            )
            token = structs.replace(token, revoked_at=moment(now))
        made.after = token.for_the_log()
    return token


def _token(row: Row) -> Token:
    token_id, user_id, name, prefix, created, revoked = row
    return Token(token_id, user_id, name, prefix, moment(created), moment_or_none(revoked))
