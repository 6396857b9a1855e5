"""The steps for backup and restore in docs/operations.md."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.postgres import find_postgres
from tests.support.processes import Gateway
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for
from tests.system.deploy.tools import run, slow
from tests.system.released.freeze import configure


class OnSqlite:
    def __init__(self, config):
        self.file = config.parent / "state/fairgate.db"

    def back_up(self, backup):
        with closing(sqlite3.connect(self.file)) as db:
            db.execute(f"VACUUM INTO '{backup}'")

    def restore(self, backup):
        for file in self.file.parent.glob("fairgate.db*"):
            file.unlink()
        run("install", "-m", "600", backup, self.file)


class OnPostgres:
    def __init__(self, config, postgres):
        self.postgres, self.dsn = postgres, config.with_name("dsn")
        self.dsn.write_text(postgres.new_database())
        config.write_text(config.read_text() + 'store {\nkind = "postgres"\ndsn_file = "dsn"\n}\n')

    def back_up(self, backup):
        run(find_postgres() / "pg_dump", "--format=custom", "--file", backup, self.dsn.read_text())

    def restore(self, backup):
        self.dsn.write_text(dsn := self.postgres.new_database())
        flags = ("--single-transaction", "--no-owner", "--dbname")
        run(find_postgres() / "pg_restore", *flags, dsn, backup)


@slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_backup_of_a_running_gateway_restores_and_the_anchor_tells(lab, request, kind):
    config, backup = configure(lab.path("gateway"), lab.scripted()), lab.path("backup")
    on_postgres = kind == "postgres"
    store = OnPostgres(config, request.getfixturevalue(kind)) if on_postgres else OnSqlite(config)
    gateway = lab.own(Gateway(config))
    key = gateway.new_key()
    assert gateway.post(CHAT, body_for(CHAT), key["key"]).is_success
    gateway.spent_by(key)
    store.back_up(backup)
    later = gateway.new_key()
    assert gateway.admin.delete(f"/admin/keys/{key['id']}").is_success
    gateway.stop()

    store.restore(backup)
    gateway.start()
    gateway.spent_by(key)
    statuses = [gateway.post(CHAT, body_for(CHAT), k["key"]).status_code for k in (key, later)]
    assert statuses == [200, 401]
    (problem,) = gateway.admin.post("/admin/audit/verify").json()["problems"]
    assert problem["reason"] in ("log_cut_short", "anchor_mismatch")
    until(lambda: gateway.metric("alerts_raised_total", kind="audit_anchor_mismatch"), "the alert")
    gateway.stop()

    moved = config.read_text().replace('path = "anchors"', 'path = "anchors"\nprefix = "second"')
    config.write_text(moved)
    gateway.start()
    until(lambda: gateway.admin.post("/admin/audit/verify").json()["anchored"], "the new anchor")
    assert gateway.admin.post("/admin/audit/verify").json()["ok"]
