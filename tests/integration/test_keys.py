import asyncio
import logging
import re

import msgspec
import pytest

from fairgate.config.schema import Org, Team
from fairgate.tenancy.authenticator import Authenticator, Caller
from fairgate.tenancy.keys import Keys, NewKey, digest_of, new_secret
from fairgate.tenancy.tenants import ensure_tenants
from fairgate.wire.errors import ApiError


def org(name, *teams):
    return Org(name=name, team=tuple(Team(name=team) for team in teams))


async def teams(db):
    return dict(await db.fetch("SELECT name, org FROM teams"))


async def refusal(call):
    with pytest.raises(ApiError) as caught:
        await call
    assert caught.value.body("req")
    return caught.value.status, caught.value.param


@pytest.fixture
async def keys(db):
    await ensure_tenants(db, (org("north", "optics", "lasers"),))
    return Keys(db)


async def test_tenants_follow_the_configuration(db):
    first = (org("north", "optics", "east"), org("south"), org("east"))
    await asyncio.gather(ensure_tenants(db, first), ensure_tenants(db, first))
    assert await teams(db) == {"optics": "north", "east": "north", "south": "south"}
    key, secret = await Keys(db).create("ada", NewKey("optics"))

    await ensure_tenants(db, (org("west", "optics"), org("east")))
    assert await teams(db) == {"optics": "west", "east": "north", "south": "south"}
    assert await Keys(db).find(digest_of(secret)) == msgspec.structs.replace(key, org="west")


async def test_a_key_works_until_it_is_revoked(keys):
    auth = Authenticator(keys, master_key="master", cache_ttl=30, failures_per_minute=60)
    key, secret = await keys.create("ada", NewKey("optics", "Zoë's laptop"))
    assert re.fullmatch(r"fg-[\w-]{43}", secret)
    assert await auth.authenticate(secret, "::1") == Caller(key.id, "north", "optics")

    revoked = await keys.revoke("ada", key.id)
    auth.forget(key.id)
    assert revoked.revoked_at >= key.created_at
    assert await refusal(auth.authenticate(secret, "::1")) == (401, None)
    assert await keys.revoke("ada", key.id) == revoked
    assert await keys.list(team=None, after=None, limit=10) == [revoked]


async def test_a_secret_is_neither_stored_nor_logged_nor_listed(keys, db, caplog):
    caplog.set_level(logging.INFO, "fairgate")
    key, secret = await keys.create("ada", NewKey("optics"))
    await keys.create("ada", NewKey("optics"), secret="short")
    await keys.revoke("ada", key.id)
    await keys.revoke("ada", key.id)

    listing = msgspec.json.encode(await keys.list(team=None, after=None, limit=10)).decode()
    rows = str(await db.fetch("SELECT * FROM api_keys"))
    for text in (listing, rows, caplog.text):
        assert secret[:8] not in text
        assert "short" not in text
    assert digest_of(secret).hex() in rows
    assert digest_of(secret).hex() not in listing + caplog.text
    assert re.search(r'"created_at":"\d{4}-\d\d-\d\dT[\d:.]+Z"', listing)
    assert caplog.text.count('"key.revoked"') == 1


async def test_a_given_secret_is_registered_once_and_stays_revoked(keys):
    secret, new = new_secret(), NewKey("optics", "first")
    one, two = await asyncio.gather(*(keys.create("ada", new, secret=secret) for _ in range(2)))
    assert one == two
    revoked = await keys.revoke("ada", one[0].id)
    assert await keys.create("ada", new, secret=secret) == (revoked, secret)
    assert await keys.find(digest_of(secret)) is None


async def test_listings_page_in_order_of_creation(keys):
    made = [(await keys.create("ada", NewKey(team)))[0] for team in ["optics", "lasers"] * 3]
    assert await keys.list(team=None, after=None, limit=4) == made[:4]
    assert await keys.list(team=None, after=made[3].id, limit=4) == made[4:]
    assert await keys.list(team="lasers", after=made[1].id, limit=4) == [made[3], made[5]]


async def test_bad_arguments_name_their_field_and_change_nothing(keys):
    for text in ["nobody", "a\0b", "\udcff", "' OR 1=1 --", "x" * 100_000]:
        assert await refusal(keys.create("ada", NewKey(text))) == (400, "team")
        assert await refusal(keys.list(team=text, after=None, limit=1)) == (400, "team")
        assert await refusal(keys.list(team=None, after=text, limit=1)) == (400, "after")
        assert await refusal(keys.revoke("ada", text)) == (404, None)
    for name in ["a\0b", "\udcff", "two\nlines", "x" * 201]:
        assert await refusal(keys.create("ada", NewKey("optics", name))) == (400, "name")
    for limit in [0, 2**64]:
        assert await refusal(keys.list(team=None, after=None, limit=limit)) == (400, "limit")
    assert await refusal(keys.revoke("ada", "key_" + "0" * 24)) == (404, None)
    assert await keys.list(team=None, after=None, limit=1) == []
