"""`fairgate migrate`, and this release beside a made-up later one."""

import asyncio
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import asyncpg
import pytest

import fairgate.infra.store
from fairgate.infra.store import migrate
from fairgate.infra.store.opening import connect
from tests.support.processes import FAIRGATE, model_block, write_config
from tests.support.wire import CHAT, body_for

STORE = Path(fairgate.infra.store.__file__).parent
FILES = sorted((STORE / "migrations").glob("*.sql"))
KNOWN = int(FILES[-1].name[:4])
TABLES = {name for file in FILES for name in re.findall(r"CREATE TABLE (\w+)", file.read_text())}
LATER_RELEASE = """
import pathlib, sys
from fairgate.cli import main
from fairgate.infra.store import migrate

folder = pathlib.Path(sys.argv.pop(1))
migrate.files = lambda package: folder
main()
"""


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, lab):
    return "" if request.param == "sqlite" else lab.store(request.getfixturevalue("postgres"))


def later_release(folder, *scripts):
    shutil.copytree(STORE / "migrations", folder / "migrations")
    for number, script in enumerate(scripts, KNOWN + 1):
        (folder / "migrations" / f"{number:04}_later.sql").write_text(script)
    return [sys.executable, "-c", LATER_RELEASE, folder]


def run(config, *words, release=FAIRGATE):
    done = subprocess.run([*release, *words, "-c", config], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def test_check_changes_nothing_and_migrate_applies_what_it_lists(lab, store):
    config = write_config(lab.path("gateway"), store)
    status, listed = run(config, "migrate", "--check")
    assert (status, re.findall("Pending: (.*)", listed)) == (3, [file.stem for file in FILES])
    assert not (config.parent / ".fairgate").exists()
    status, applied = run(config, "migrate")
    assert (status, applied.count("Applied: ")) == (0, len(FILES))
    assert run(config, "migrate", "--check")[0] == 0


def test_a_store_that_cannot_be_read_is_a_failure_and_not_pending(tmp_path):
    config = write_config(tmp_path, "")
    (tmp_path / ".fairgate").mkdir()
    (tmp_path / ".fairgate/fairgate.db").write_text("not a database, " * 100)
    status, said = run(config, "migrate", "--check")
    assert (status, "not a database" in said) == (1, True)


def test_a_release_runs_on_through_a_compatible_migration_but_not_the_next(lab, store):
    gateway = lab.gateway(model_block("m", lab.scripted().url) + store)

    def works(requests):
        key = gateway.new_key()
        assert gateway.post(CHAT, body_for(CHAT), key["key"]).is_success
        gateway.spent_by(key)
        assert gateway.spend()[0]["requests"] == requests
        assert gateway.admin.post("/admin/audit/verify").json()["ok"]

    works(1)
    added = f"-- needs: {KNOWN}\n"
    added += "".join(f"ALTER TABLE {table} ADD COLUMN later TEXT;\n" for table in TABLES)
    status, said = run(gateway.config, "migrate", release=later_release(lab.path("next"), added))
    assert status == 0, said
    works(2)
    gateway.stop()
    gateway.start()
    works(3)
    gateway.stop()
    status, said = run(gateway.config, "migrate", "--check")
    assert (status, "compatible" in said) == (0, True)

    release = later_release(lab.path("after next"), added, "ALTER TABLE orgs RENAME TO owners;")
    assert run(gateway.config, "migrate", release=release)[0] == 0
    assert run(gateway.config, "migrate")[0] == 4
    status, said = run(gateway.config, "serve")
    assert (status, f"schema version {KNOWN + 2}" in said) == (1, True)


def test_no_query_depends_on_how_many_columns_a_table_has():
    fragile = r"(?<!\()(SELECT|RETURNING) (\w+\.)?\*(?! FROM unnest)|INTO \w+ (VALUES|SELECT)"
    assert [p.name for p in STORE.parent.rglob("*.py") if re.search(fragile, p.read_text())] == []


def test_a_migration_that_fails_leaves_nothing_behind(tmp_path):
    config = write_config(tmp_path, "")
    release = later_release(tmp_path / "next", "CREATE TABLE half (a TEXT); NONSENSE;")
    assert run(config, "migrate", release=release)[0] == 1
    with closing(sqlite3.connect(tmp_path / ".fairgate/fairgate.db")) as db:
        assert db.execute("SELECT name FROM sqlite_master").fetchall() == []


@pytest.mark.parametrize("store_settings", ["postgres"], indirect=True)
async def test_a_migration_gives_way_to_a_long_transaction(
    db, store_settings, tmp_path, monkeypatch
):
    later_release(tmp_path / "next", "ALTER TABLE orgs ADD COLUMN later TEXT;")
    monkeypatch.setattr(migrate, "files", lambda package: tmp_path / "next")
    monkeypatch.setattr(migrate, "ATTEMPTS", 2)
    monkeypatch.setattr(migrate, "PAUSE_SECONDS", 0)
    backup = await asyncpg.connect((tmp_path / "dsn").read_text())
    await backup.execute("BEGIN; SELECT 1 FROM orgs")
    other = await connect(store_settings, tmp_path)
    migrating = asyncio.create_task(migrate.migrate(other))
    while not migrating.done():
        await db.fetch("SELECT COUNT(*) FROM orgs")  # queued behind it, but never for long
        await asyncio.sleep(0.05)
    with pytest.raises(migrate.TableBusy, match="changed nothing"):
        await migrating
    await backup.close()
    assert (await migrate.migrate(other)).pending == [f"{KNOWN + 1:04}_later"]
    await other.close()
