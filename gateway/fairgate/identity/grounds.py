"""The rows behind browser sessions and sign-in tickets."""

from msgspec import Struct, structs

from fairgate.store import Database, Session
from fairgate.tenancy.credentials import digest_of
from fairgate.tenancy.rows import now_ms

# Of sessions, and of tickets. One more ends the oldest.
MAX_PER_ACTOR = 20

_COLUMNS = "actor, expires_ms, token_id, master_proof, issuer, renewal, recheck_ms, claims_until_ms"


class Grounds(Struct, frozen=True):
    """What a session or a ticket stands on: its row."""

    actor: str
    expires_ms: int
    token_id: str = ""
    master_proof: str = ""
    issuer: str = ""
    renewal: str = ""
    recheck_ms: int = 0
    claims_until_ms: int = 0


async def find_grounds(db: Database, secret: str, *, is_ticket: bool) -> Grounds | None:
    rows = await db.fetch(
        f"SELECT {_COLUMNS} FROM sessions WHERE sha256 = $1 AND is_ticket = $2 AND expires_ms > $3",
        digest_of(secret).hex(),
        is_ticket,
        now_ms(),
    )
    return Grounds(*rows[0]) if rows else None


async def insert_grounds(store: Session, secret: str, grounds: Grounds, *, is_ticket: bool) -> None:
    """Also prunes what has expired, and the actor's oldest beyond the limit."""
    now = now_ms()
    await store.execute("DELETE FROM sessions WHERE expires_ms <= $1", now)
    theirs = "FROM sessions WHERE actor = $1 AND is_ticket = $2"
    await store.execute(
        f"DELETE {theirs} AND sha256 NOT IN"
        f" (SELECT sha256 {theirs} ORDER BY created_ms DESC LIMIT {MAX_PER_ACTOR - 1})",
        grounds.actor,
        is_ticket,
    )
    await store.execute(
        f"INSERT INTO sessions (sha256, is_ticket, created_ms, {_COLUMNS})"
        " VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)",
        digest_of(secret).hex(),
        is_ticket,
        now,
        *structs.astuple(grounds),
    )
