"""Writes what this version stores to tests/system/released/VERSION, for every later one to open."""

import hashlib
import json
import shutil
import sqlite3
import tempfile
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import psutil

from tests.e2e.conftest import Lab
from tests.support.exporting import children, logging_block
from tests.support.processes import Gateway, model_block, write_config
from tests.support.waiting import until
from tests.support.wire import CHAT, body_for

HERE = Path(__file__).parent
STORED, JOURNALLED = 2, 3
FEATURES = f"""
state_dir = "state"
audit {{
  signing_key_file = "audit.key"
  anchor = "anchors"
}}
export "anchors" {{
  kind = "file"
  path = "anchors"
}}
export "local" {{
  kind = "file"
  path = "out"
}}
{logging_block(batch_records=1)}
"""


def configure(folder, upstream):
    config = write_config(folder, model_block("m", upstream.url) + FEATURES)
    (folder / "audit.key").write_text("a1" * 32)
    return config


def migration_digests():
    scripts = (files("fairgate.infra.store") / "migrations").iterdir()
    return {each.name: hashlib.sha256(each.read_text().encode()).hexdigest() for each in scripts}


def crash_with_work_undone(lab, folder):
    """Leaves records in the journal and request logs in the spool. Returns the key."""
    gateway = lab.own(Gateway(configure(folder, lab.scripted())))
    (folder / "out").mkdir(exist_ok=True)
    (folder / "out/requests").touch()  # in the way of every delivery
    key = gateway.new_key()
    budget = {"kind": "team", "name": "a1", "period": "month", "max_cost": 100}
    assert gateway.admin.put("/admin/budgets", json=budget).is_success
    assert gateway.admin.post("/admin/users", json={"name": "ada"}).is_success
    for _ in range(STORED):
        assert gateway.post(CHAT, body_for(CHAT), key["key"]).is_success
    gateway.spent_by(key, STORED)
    gateway.stop()
    gateway.start()
    assert gateway.http.get("/v1/models", headers={"x-api-key": key["key"]}).is_success
    state = folder / "state"
    with closing(sqlite3.connect(state / "fairgate.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        for _ in range(JOURNALLED):
            assert gateway.post(CHAT, body_for(CHAT), key["key"]).is_success
        journal = state / "journal"
        until(lambda: sum(f.read_text().count("\n") for f in journal.glob("*.jsonl")) == JOURNALLED)
        until(lambda: len(list(state.glob("spool/*/local/*.object"))) == STORED + JOURNALLED)
        exporters = children(gateway)
        gateway.kill()
        psutil.wait_procs(exporters, 30)
    return key


def main():
    target = HERE / version("fairgate")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder = Path(scratch) / "gateway"
        key = crash_with_work_undone(Lab(Path(scratch), stack), folder)
        shutil.rmtree(target, ignore_errors=True)
        for name in ("state/journal", "state/spool", "anchors"):
            shutil.copytree(folder / name, target / name)
        with closing(sqlite3.connect(folder / "state/fairgate.db")) as db:
            (target / "fairgate.sql").write_text("\n".join(db.iterdump()) + "\n")
    today = datetime.now(UTC).date()
    facts = {
        "key": key["key"],
        "requests": STORED + JOURNALLED,
        "days": {"from": str(today - timedelta(1)), "to": str(today + timedelta(1))},
        "migrations": dict(sorted(migration_digests().items())),
    }
    (target / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")
    print(f"Wrote {target}")


if __name__ == "__main__":
    main()
