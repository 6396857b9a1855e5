"""Tickets, sessions and a person's data, against a store in memory."""

from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from sanic import Request
from sanic.compat import Header

from fairgate.infra.config.schema import Config, Store
from fairgate.infra.config.schema.records import Audit, Export, Logging
from fairgate.infra.store import open_database
from fairgate.tenancy import tokens, users
from fairgate.tenancy.access import MASTER, Principal
from fairgate.tenancy.identity import personal_data, sessions
from fairgate.tenancy.identity.personal_data import erase
from fairgate.tenancy.identity.sessions import Sessions
from fairgate.tenancy.rows import now_ms
from fairgate.wire.errors import ApiError

DAY_MS = 86_400_000


@pytest.fixture
async def db():
    db = await open_database(Store(kind="memory"), Path())
    yield db
    await db.close()


def request(cookie="", host="127.0.0.1:8080", **more):
    headers = Header({"host": host, "cookie": cookie.partition(";")[0], **more})
    app = SimpleNamespace(ctx=SimpleNamespace(proxies=None))
    return Request(b"/", headers, "1.1", "GET", None, app)


async def signed_in(keeper, principal=MASTER, bearer="m"):
    ticket, _ = await keeper.issue_ticket(principal, bearer)
    return request(await keeper.redeem(request(), ticket))


def skip_ahead(monkeypatch, ms):
    monkeypatch.setattr(sessions, "now_ms", lambda: now_ms() + ms)


async def test_a_ticket_is_good_once_and_briefly(db, monkeypatch):
    keeper = Sessions(db, lambda: "m")
    (first, _), (second, _) = [await keeper.issue_ticket(MASTER, "m") for _ in range(2)]
    assert await keeper.find(request(f"fairgate-session-8080={first}")) is None
    cookie = await keeper.redeem(request(), first)
    assert (await keeper.find(request(cookie))).principal == MASTER
    assert await keeper.redeem(request(), first) is None
    assert await keeper.redeem(request(), cookie.split(";")[0].partition("=")[2]) is None
    skip_ahead(monkeypatch, 301_000)
    assert await keeper.redeem(request(), second) is None
    with pytest.raises(ApiError):
        await keeper.issue_ticket(MASTER, "")


async def test_a_session_ends_with_what_made_it(db):
    master = ["m"]
    keeper, user = Sessions(db, lambda: master[0]), await users.create_user(db, "master", "ada")
    token, secret = await tokens.create_token(db, "master", user, "")
    ada = Principal(user.id, "ada", ())
    hers, masters = await signed_in(keeper, ada, secret), await signed_in(keeper)
    master[0] = "rotated"
    assert await keeper.find(masters) is None
    assert (await keeper.find(hers)).principal == ada
    await tokens.revoke_token(db, "master", user, token.id)
    assert await keeper.find(hers) is None


async def test_sessions_are_bounded_and_pruned(db, monkeypatch):
    keeper = Sessions(db, lambda: "m")
    browsers = [await signed_in(keeper) for _ in range(sessions.MAX_PER_ACTOR + 3)]
    assert sum([bool(await keeper.find(each)) for each in browsers]) == sessions.MAX_PER_ACTOR
    skip_ahead(monkeypatch, DAY_MS)
    assert await keeper.find(browsers[-1]) is None
    await signed_in(keeper)
    assert len(await db.fetch("SELECT 1 FROM sessions")) == 1


@pytest.mark.parametrize(
    ("headers", "name"),
    [
        ({"host": "localhost:81"}, "fairgate-session-81"),
        ({"host": "[::1]"}, "fairgate-session-80"),
        ({"host": "llm.example.org"}, "__Host-fairgate-session"),
        ({"x-forwarded-proto": "https"}, "__Host-fairgate-session"),
    ],
)
async def test_only_plain_loopback_gets_a_cookie_that_is_not_secure(db, headers, name):
    keeper = Sessions(db, lambda: "m")
    ticket, _ = await keeper.issue_ticket(MASTER, "m")
    cookie = await keeper.redeem(request(**headers), ticket)
    assert (cookie.partition("=")[0], "Secure" in cookie) == (name, "Host" in name)
    assert await keeper.find(request(cookie, **headers))


async def test_an_export_comes_in_pages(db, monkeypatch):
    user = await users.create_user(db, "master", "ada")
    async with db.transaction() as store:
        for number in range(7):
            await store.execute(
                "INSERT INTO usage_records VALUES ($1, 1, 0, 1, 1, 0, 0, 1, 0, 200, FALSE, FALSE,"
                " FALSE, $2, 'o', 't', '', 'k', 'm', '', '', 'r', 'usd', $3, '')",
                *(number // 3, f"req_{number}", user.id),
            )
    monkeypatch.setattr(personal_data, "PAGE_ROWS", 2)
    pages = [await personal_data.compile_dossier(db, user, None)]
    while pages[-1].next:
        pages.append(await personal_data.compile_dossier(db, user, pages[-1].next))
    assert [row["id"] for page in pages for row in page.requests] == [f"req_{n}" for n in range(7)]
    assert [row["action"] for page in pages for row in page.audit] == ["user.created"]


async def test_erasure_lists_what_is_locked_and_until_when(db):
    user = await users.create_user(db, "master", "ada")
    async with db.transaction() as store:
        for day in (3, 9):
            await store.execute(
                "INSERT INTO usage_days VALUES ($1, 1, 1, 1, 0, 0, 0, 0, 0, FALSE, TRUE,"
                " 'o', 'used', '', 'k', $2, 'm', '', 'usd', '')",
                *(day * DAY_MS, user.id),
            )
    config = Config(
        master_key_file=None,
        audit=Audit(anchor="s3"),
        export=(Export(name="s3", kind="s3", prefix="g/", retention=10 * 86_400),),
        logging=(
            Logging(name="full", teams=("used",), destination="s3", content=True, lock=True),
            Logging(name="loose", teams=("used",), destination="s3"),
            Logging(name="other", teams=("unused",), destination="s3", lock=True),
        ),
    )
    soonest = datetime.now(UTC).date() + timedelta(days=10)
    audit, full, loose = (await erase(db, "master", user, config)).remains
    assert audit.prefix == "g/audit/entries/"
    assert soonest < audit.locked_until <= soonest + timedelta(days=2)
    assert (full.prefix, full.holds) == ("g/requests/full/", "random ids, prompts and answers")
    assert (full.last_day, full.locked_until) == (date(1970, 1, 10), date(1970, 1, 22))
    assert (loose.first_day, loose.locked_until) == (date(1970, 1, 4), None)
