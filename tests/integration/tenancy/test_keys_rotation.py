"""Scheduled rotation against a real Vault, with a fault at each of its steps."""

import asyncio
import logging
import secrets
import time

import pytest
from msgspec.structs import replace

from fairgate.infra.config import schema
from fairgate.infra.config.vault import write_field
from fairgate.infra.config.vault.reference import VaultUnavailable
from fairgate.tenancy import callers, key_secrets, keys, rotation
from fairgate.tenancy.authenticator import Authenticator
from fairgate.tenancy.credentials import digest_of
from fairgate.tenancy.keys import Keys
from fairgate.tenancy.rotation import set_schedule
from fairgate.tenancy.rows import HOUR_MS
from fairgate.tenancy.tenants import ensure_tenants
from fairgate.wire.admin.keys import NewKey, NewSchedule
from fairgate.wire.errors import ApiError


class Crash(Exception):
    pass


class Site:
    """A key whose first secret is `first`, and a clock that can be moved on."""

    def __init__(self, db, vault, token_file, monkeypatch):
        self.db, self.vault, self.keys, self.ahead_ms = db, vault, Keys(db), 0
        self.folder = secrets.token_hex(6)
        self.token_file, self._monkeypatch = token_file, monkeypatch
        self.give_rights("patch", "create")
        token = schema.SecretRef("file", str(token_file))
        self.config = schema.Config(
            master_key_file=token,
            vault=schema.Vault(address=vault.address, token_file=token),
            key_rotation=schema.KeyRotation(vault_prefix=f"secret/{self.folder}"),
        )
        self.auth = Authenticator(self.keys, master_key="m", cache_ttl=30, failures_per_minute=0)
        for module in (callers, keys, key_secrets, rotation):
            monkeypatch.setattr(module, "now_ms", lambda: int(time.time() * 1000) + self.ahead_ms)

    def give_rights(self, *rights):
        self.token_file.write_text(self.vault.token_for(f"{self.folder}/*", *rights))

    async def schedule(self, key, place="optics/app#key", every="24h"):
        new = NewSchedule(every, "1h", f"vault:secret/{self.folder}/{place}")
        return await set_schedule(self.db, "ada", key.id, new, self.config.key_rotation)

    async def check(self, hours_later=0, write=write_field):
        self.ahead_ms += hours_later * HOUR_MS
        self._monkeypatch.setattr(rotation, "write_field", write)
        await rotation.rotate_due_keys(self.db, self.auth, self.config)

    def delivered(self):
        return self.vault.read(f"{self.folder}/optics/app")["key"]

    async def working(self, *candidates):
        return [bool(await self.keys.find(digest_of(secret))) for secret in candidates]

    async def secrets_stored(self):
        return len(await self.db.fetch("SELECT 1 FROM key_secrets"))


@pytest.fixture
async def site(db, vault, tmp_path, monkeypatch):
    await ensure_tenants(db, (schema.Org(name="optics"),))
    made = Site(db, vault, tmp_path / "token", monkeypatch)
    made.key, made.first = await made.keys.create("ada", NewKey("optics"))
    await made.schedule(made.key)
    return made


async def test_replicas_rotate_a_due_key_once_and_the_old_secret_lasts_the_grace(site, db, caplog):
    caplog.set_level(logging.INFO, "fairgate")
    await asyncio.gather(site.check(), site.check(), site.check())
    second = site.delivered()
    assert await site.working(site.first, second) == [True, True]
    query = "SELECT actor, team FROM audit_entries WHERE action = 'key.rotated'"
    assert await db.fetch(query) == [("schedule", "optics")]
    assert second not in caplog.text + str(await db.fetch("SELECT * FROM audit_entries"))

    await site.schedule(site.key, every="25h")
    await site.check(hours_later=24)
    assert site.delivered() == second
    assert await site.working(site.first, second) == [False, True]
    await site.check(hours_later=1)
    assert site.delivered() != second
    assert await site.secrets_stored() == 3


async def test_a_refused_write_is_undone_and_tried_again(site, db):
    site.give_rights("read")
    await site.check()
    await site.check(hours_later=2)
    assert (
        len(await db.fetch("SELECT 1 FROM audit_entries WHERE action = 'key.rotation_failed'")) == 2
    )
    assert (await site.working(site.first), await site.secrets_stored()) == ([True], 1)
    site.give_rights("patch", "create")
    await site.check()
    assert await site.working(site.delivered()) == [True]


@pytest.mark.parametrize("fault", [Crash, VaultUnavailable])
async def test_what_reached_vault_works_even_if_the_gateway_never_learns_of_it(site, fault):
    def write_and_fail(*args):
        write_field(*args)
        raise fault("no answer")

    await asyncio.gather(site.check(write=write_and_fail), return_exceptions=True)
    unconfirmed = site.delivered()
    site.give_rights("read")
    await site.check(hours_later=100)
    assert await site.working(site.first, unconfirmed) == [True, True]

    site.give_rights("patch", "create")
    await site.check()
    assert await site.working(site.first, unconfirmed, site.delivered()) == [True] * 3
    await site.check(hours_later=2)
    assert await site.working(site.first, unconfirmed, site.delivered()) == [False, False, True]


async def test_a_manual_rotation_during_the_write_wins_and_the_key_stays_due(site):
    loop, manual = asyncio.get_running_loop(), []

    def overtaken(*args):
        rotating = key_secrets.rotate_key(site.db, "ada", site.key.id, 0)
        manual.append(asyncio.run_coroutine_threadsafe(rotating, loop).result()[0])
        write_field(*args)

    await site.check(write=overtaken)
    assert await site.working(site.first, site.delivered(), *manual) == [False, False, True]
    await site.check()
    assert await site.working(site.delivered()) == [True]


async def test_nothing_is_written_outside_a_prefix_that_has_changed(site):
    site.config = replace(site.config, key_rotation=schema.KeyRotation(vault_prefix="secret/new"))
    written = []
    await site.check(write=lambda *args: written.append(args))
    assert (written, await site.secrets_stored()) == ([], 1)


async def test_a_target_lies_in_the_teams_folder_and_belongs_to_one_key(site):
    other, _ = await site.keys.create("ada", NewKey("optics"))
    outside = ["lasers/app#key", "optics2/app#key", "optics#key", "optics/../lasers/app#key"]
    disguised = ["optics//app#key", "optics/./app#key", "optics/app/#key", "optics/%61pp#key"]
    places = dict.fromkeys([*outside, *disguised, "optics/app#key?version=1", "optics/app"], 400)
    for place, status in (places | {"optics/app#key": 409}).items():
        with pytest.raises(ApiError) as caught:
            await site.schedule(other, place)
        assert (caught.value.status, caught.value.param) == (status, "target"), place

    await site.keys.revoke("ada", site.key.id)
    await site.schedule(other)
    await site.check()
    assert (await site.keys.find(digest_of(site.delivered()))).caller.key_id == other.id
    assert (await site.schedule(other, every="0s")).rotation is None
