"""What each release stored, opened by today's code. `just freeze-release` adds a release."""

import gzip
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.processes import Gateway
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for
from tests.system.released.freeze import HERE, configure, migration_digests

RELEASES = sorted(file.parent for file in HERE.glob("*/facts.json"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@each_release
def test_a_released_migration_has_not_been_edited(release):
    frozen = json.loads((release / "facts.json").read_text())["migrations"]
    assert frozen.items() <= migration_digests().items(), "add a migration instead"


@each_release
def test_a_releases_database_journal_spool_and_anchors_are_taken_up(release, lab):
    folder = shutil.copytree(release, lab.path("gateway"))
    facts = json.loads((folder / "facts.json").read_text())
    with closing(sqlite3.connect(folder / "state/fairgate.db")) as db:
        db.executescript((folder / "fairgate.sql").read_text())
    gateway = lab.own(Gateway(configure(folder, lab.scripted())))

    (row,) = gateway.spend(**facts["days"])
    assert (row["requests"], row["prompt_tokens"]) == (facts["requests"], 33 * facts["requests"])
    until(lambda: len(list(folder.glob("out/**/*.gz"))) == facts["requests"], "the spool")
    logged = [json.loads(gzip.decompress(file.read_bytes())) for file in folder.glob("out/**/*.gz")]
    assert len({line["request_id"] for line in logged}) == facts["requests"]
    verdict = gateway.admin.post("/admin/audit/verify").json()
    assert (verdict["ok"], verdict["anchored"]) == (True, True), verdict
    assert gateway.post(CHAT, body_for(CHAT), facts["key"]).is_success
    assert '"a1"' in gateway.admin.get("/admin/budgets").text
    assert '"ada"' in gateway.admin.get("/admin/users").text
