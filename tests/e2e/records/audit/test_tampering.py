"""A real gateway writes a log and anchors it in MinIO. Each test then tampers with a copy."""

import contextlib
import gzip
import shutil
import sqlite3
from types import SimpleNamespace

import msgspec
import pytest
from cryptography.exceptions import InvalidSignature
from msgspec import structs

from fairgate.infra.config.schema import SecretRef
from fairgate.infra.config.signing_keys import SigningKey, read_signing_key
from fairgate.records.audit import formats
from fairgate.records.audit.formats import ORIGIN, Entry, entry_hash, sign
from tests.e2e.records.audit import outsider
from tests.e2e.records.audit.officer import (
    audit_block,
    fairgate,
    fault,
    folder_export,
    keygen,
    settle,
    verify,
)
from tests.support.processes import model_block, write_config


@pytest.fixture(scope="module")
def log(module_lab, _minio):
    minio = _minio
    minio.start()
    folder, bucket = module_lab.folder, minio.new_bucket()
    public = keygen(folder / "audit.key")
    gateway = module_lab.gateway(
        model_block("m", module_lab.scripted().url)
        + audit_block(folder / "audit.key", 'anchor = "archive"')
        + minio.export_block("archive", bucket, folder, settings='prefix = "site/"')
    )
    database = gateway.config.parent / ".fairgate" / "fairgate.db"
    for round_ in range(3):
        for _ in range(4):
            gateway.new_key(name="é\u2603", tags=["t"])
        gateway.admin.put("/admin/budgets", json={"kind": "org", "name": "a", "max_cost": round_})
        backed_up = settle(gateway)
        if round_ == 1:
            with opened(database) as live, opened(folder / "backup.db") as backup:
                live.backup(backup)
            backup_end = backed_up
    gateway.stop()
    names = [version["Key"] for version in minio.versions(bucket)]
    objects = {name.removeprefix("site/"): minio.read(bucket, name) for name in names}
    # Opening S3 takes longer than a check, so most checks find the same objects in a folder.
    mirror = audit_block(folder / "audit.key", 'anchor = "archive"')
    mirror += folder_export(save(objects, folder / "mirror"))
    return SimpleNamespace(
        config=gateway.config,
        mirror=write_config(module_lab.path("officer"), mirror),
        database=database,
        backup=folder / "backup.db",
        backup_end=backup_end,
        last=backed_up + 1,
        public=public,
        stolen=read_signing_key(SecretRef("file", str(folder / "audit.key"))),
        bucket=bucket,
        objects=objects,
    )


def save(objects, folder):
    for name, body in objects.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(body)
    return folder


def opened(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None))


@pytest.fixture
def copy(log, tmp_path):
    """The database in the hands of someone who can drop its triggers."""
    with opened(log.database) as original, opened(tmp_path / "fairgate.db") as db:
        original.backup(db)
        for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type='trigger'").fetchall():
            db.execute(f"DROP TRIGGER {name}")
        yield db


@pytest.fixture
def check(log, tmp_path):
    return lambda *more: verify(
        "-c", log.mirror, "--state-dir", tmp_path, "--public-key", log.public, *more
    )


def move(where, by):
    return (
        f"UPDATE audit_entries SET seq = -(seq + {by}) WHERE {where};"
        " UPDATE audit_entries SET seq = -seq WHERE seq < 0;"
    )


def swap(a, b):
    return move(f"seq = {a}", 1000) + move(f"seq = {b}", a - b) + move("seq > 1000", b - a - 1000)


FORGED = (
    "INSERT INTO audit_entries VALUES (5, 1, 'admin', 'x', '', '', '', '', '', '', '', 0, '', '');"
)
EDITS = {
    "edited": ("UPDATE audit_entries SET actor = 'usr_1' WHERE seq = 5", "entry_altered"),
    "text moved between fields": (
        "UPDATE audit_entries SET org = org || team, team = '' WHERE seq = 5",
        "entry_altered",
    ),
    "inserted": (move("seq >= 5", 1) + FORGED, "entry_inserted"),
    "neighbours swapped": (swap(5, 6), "entries_reordered"),
    "distant ones swapped": (swap(5, 12), "entries_reordered"),
    "deleted": ("DELETE FROM audit_entries WHERE seq = 5", "entries_missing"),
    "deleted and closed up": (
        "DELETE FROM audit_entries WHERE seq = 5;" + move("seq > 5", -1),
        "entry_altered",
    ),
}


def rewrite(db, key=None):
    """Edits entry 5 and mends every hash after it, and with a key every checkpoint too."""
    previous, hashes = ORIGIN, {}
    db.execute("UPDATE audit_entries SET actor = 'usr_1' WHERE seq = 5")
    for row in db.execute("SELECT * FROM audit_entries ORDER BY seq").fetchall():
        previous = hashes[row[0]] = entry_hash(previous, Entry(*row))
        db.execute("UPDATE audit_entries SET hash = ? WHERE seq = ?", (previous, row[0]))
    query = "SELECT seq, previous, time_ms FROM audit_checkpoints"
    for seq, *rest in db.execute(query).fetchall() if key else ():
        values = structs.astuple(sign(key, seq, hashes[seq], *rest))
        db.execute("REPLACE INTO audit_checkpoints VALUES (?, ?, ?, ?, ?, ?, ?)", values)


def test_the_honest_database_passes(log, copy, check):
    report = check("-c", log.config)
    assert (report["verdict"], report["notes"]) == ("intact", [])
    assert (report["first"], report["unsigned"]) == (1, 0)
    # The last entry is the shutdown's, so its checkpoint was made and delivered on the way out.
    assert report["last"] == report["anchor_seq"] == log.last


@pytest.mark.parametrize("edit", EDITS)
def test_a_changed_entry_is_named(copy, check, edit):
    script, reason = EDITS[edit]
    copy.executescript(script)
    assert fault(check()) == (reason, 5)


def test_mended_hashes_contradict_the_checkpoint(copy, check):
    rewrite(copy)
    ((signed,),) = copy.execute("SELECT MAX(seq) FROM audit_checkpoints WHERE seq < 5")
    assert fault(check()) == ("history_rewritten", signed + 1)


def test_a_log_signed_anew_is_exposed(log, copy, check):
    rewrite(copy, SigningKey(bytes(32)))
    assert fault(check()) == ("unknown_key", 1)
    rewrite(copy, log.stolen)
    assert check("--anchor", "none")["verdict"] == "intact"
    assert fault(check("-c", log.config)) == ("anchor_mismatch", 5)
    for table in ("audit_entries", "audit_checkpoints"):
        copy.execute(f"DELETE FROM {table} WHERE seq > ?", (log.backup_end,))
    assert fault(check()) == ("anchor_mismatch", 5)


def test_a_log_stripped_of_its_signatures_is_not_called_intact(copy, check):
    rewrite(copy)
    copy.execute("DELETE FROM audit_checkpoints")
    assert "no checkpoint" in check("--anchor", "none")["error"]


def test_a_log_whose_tail_was_cut_is_exposed(log, copy, check):
    copy.execute("DELETE FROM audit_entries WHERE seq > ?", (log.backup_end,))
    assert fault(check("--anchor", "none")) == ("log_cut_short", log.backup_end + 1)
    copy.execute("DELETE FROM audit_checkpoints WHERE seq > ?", (log.backup_end,))
    assert "No anchor was checked" in check("--anchor", "none")["notes"][0]
    assert fault(check()) == ("log_cut_short", log.backup_end + 1)


def test_a_cut_start_is_not_taken_for_pruning(log, copy, check):
    copy.execute("DELETE FROM audit_entries WHERE seq <= ?", (log.backup_end,))
    assert fault(check()) == ("entries_missing", 1)


def test_a_restored_backup_contradicts_the_anchor(log, tmp_path, check):
    shutil.copy(log.backup, tmp_path / "fairgate.db")
    assert fault(check()) == ("log_cut_short", log.backup_end + 1)


def test_an_emptied_database_is_exposed(copy, check):
    for table in ("audit_entries", "audit_checkpoints"):
        copy.execute(f"DELETE FROM {table}")
        assert fault(check()) == ("log_emptied", 1)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("DELETE FROM audit_checkpoints WHERE previous = 0", "checkpoint_missing"),
        ("DELETE FROM audit_checkpoints", "checkpoint_missing"),
        ("UPDATE audit_checkpoints SET time_ms = 1", "bad_signature"),
        ("UPDATE audit_checkpoints SET hash = 'x'", "malformed"),
        ("UPDATE audit_checkpoints SET seq = 'x' WHERE previous = 0", "malformed"),
    ],
)
def test_damaged_checkpoints_are_exposed(copy, check, script, reason):
    copy.execute(script)
    assert fault(check())[0] == reason


def test_an_anchor_file_is_read_in_any_encoding(log, copy, check, tmp_path):
    text = msgspec.json.format(log.objects[formats.checkpoint_name(log.last)].decode())
    (tmp_path / "kept.json").write_text(text, "utf-16", newline="\r\n")
    assert check("--anchor", f"file:{tmp_path}/kept.json")["anchored"]
    rewrite(copy, log.stolen)
    assert fault(check("--anchor", f"file:{tmp_path}/kept.json"))[0] == "anchor_mismatch"


@pytest.fixture
def export(log, minio):
    """A locked bucket with the same objects, and an officer who has nothing else."""
    bucket = minio.new_bucket()

    def put(name, body):
        lock = {"ObjectLockMode": "COMPLIANCE", "ObjectLockRetainUntilDate": "2999-01-01"}
        minio.s3.put_object(Bucket=bucket, Key=name, Body=body, **lock)

    def fill(without=None):
        for name in log.objects.keys() - {without}:
            put(name, log.objects[name])

    def check(place=f"s3://{bucket}", secret=minio.secret_key):
        keys = {"AWS_ACCESS_KEY_ID": minio.access_key, "AWS_SECRET_ACCESS_KEY": secret}
        options = ("--endpoint", minio.endpoint, "--public-key", log.public)
        return verify("--export", place, *options, env=keys)

    return SimpleNamespace(bucket=bucket, put=put, fill=fill, check=check)


def segment_with(log, seq):
    for name in log.objects:
        if (match := formats.SEGMENT_NAME.fullmatch(name)) and int(match[1]) <= seq <= int(
            match[2]
        ):
            return name, int(match[1])
    raise LookupError(seq)


def edited(segment):
    return gzip.compress(gzip.decompress(segment).replace(b'"master"', b'"nobody"'))


def test_the_honest_export_passes_and_an_outsider_agrees(log, export):
    report = export.check(f"s3://{log.bucket}/site")
    assert (report["verdict"], report["entries"], report["unsigned"]) == ("intact", log.last, 0)
    assert "under Object Lock until" in report["notes"][0]
    assert outsider.verify(log.objects, log.public) == log.last


def test_the_outsider_refuses_what_is_forged(log):
    name, _ = segment_with(log, 5)
    with pytest.raises(AssertionError):
        outsider.verify(log.objects | {name: edited(log.objects[name])}, log.public)
    with pytest.raises(InvalidSignature):
        outsider.verify(log.objects, SigningKey(bytes(32)).public)


def test_an_overwritten_anchor_is_exposed_even_with_the_stolen_key(log, export):
    export.fill()
    name = formats.checkpoint_name(log.last)
    export.put(name, log.objects[name])
    assert export.check()["verdict"] == "intact"
    export.put(name, sign(log.stolen, log.last, ORIGIN, 0, 0).encode())
    assert fault(export.check()) == ("object_overwritten", log.last)


def test_an_overwritten_segment_is_exposed(log, export):
    export.fill()
    name, first = segment_with(log, 5)
    export.put(name, edited(log.objects[name]))
    assert fault(export.check()) == ("object_overwritten", first)


def test_a_delete_marker_in_the_export_is_exposed(log, export, minio, copy, check, tmp_path):
    export.fill()
    minio.s3.delete_object(Bucket=export.bucket, Key=formats.checkpoint_name(log.last))
    assert fault(export.check()) == ("delete_marker", log.last)
    config = tmp_path / "gateway.hcl"
    config.write_text(
        log.config.read_text().replace(log.bucket, export.bucket).replace("site/", "")
    )
    assert fault(check("-c", config)) == ("delete_marker", log.last)


@pytest.mark.parametrize("seq", [1, 5])
def test_a_missing_segment_is_exposed(log, export, seq):
    name, first = segment_with(log, seq)
    export.fill(without=name)
    assert fault(export.check()) == ("segment_missing", first)


def test_a_thief_cannot_continue_the_export_with_another_history(log, export):
    export.fill()
    entry = Entry(log.last + 1, 0, "admin", "x", "", "", "", "", "", "", "", 0, "null")
    entry.hash = entry_hash("f" * 64, entry)
    packer = formats.Packer()
    export.put(*[*packer.add([entry]), *packer.finish()][0][:2])
    forged = sign(log.stolen, entry.seq, entry.hash, log.last, 0)
    export.put(formats.checkpoint_name(entry.seq), forged.encode())
    assert fault(export.check()) == ("entry_altered", entry.seq)


def test_what_cannot_be_checked_is_not_called_tampered(log, export, check, tmp_path):
    assert "no checkpoint" in export.check()["error"]
    assert export.check(f"s3://{log.bucket}/site", secret="wrong")["verdict"] == "unchecked"
    assert "is not a folder" in export.check(tmp_path / "nowhere")["error"]
    assert "no database" in check()["error"]
    assert "cannot read the configuration" in check("-c", tmp_path / "none.hcl")["error"]
    assert "--public-key" in verify("-c", log.config)["error"]
    assert list(tmp_path.iterdir()) == []


@pytest.fixture
def folder(log, tmp_path):
    return save(log.objects, tmp_path)


def test_the_verdict_is_printed_in_words(log, folder):
    (folder / "key.txt").write_text(f"{log.public}\n", "utf-16", newline="\r\n")
    command = ("audit", "verify", "--export", folder, "--public-key", folder / "key.txt")
    lines = fairgate(*command).stdout.splitlines()
    assert "is not locked" in lines[0]
    assert "ago. Nothing later is proven." in lines[1]
    ends = f"signed up to entry {log.last}, anchored up to entry {log.last}"
    assert lines[2] == f"INTACT: entries 1 to {log.last}, {ends}."
    name, first = segment_with(log, 5)
    (folder / name).write_bytes(edited(log.objects[name]))
    result = fairgate(*command)
    assert result.exit_code == 1
    assert result.stdout.startswith(f"TAMPERED at entry {first} (entry_altered): ")


def test_a_stray_file_is_noted_whatever_its_name(log, folder):
    (folder / formats.SEGMENTS / "caf\udce9.txt").touch()
    report = verify("--export", folder, "--public-key", log.public)
    assert (report["verdict"], "ignored" in report["notes"][1]) == ("intact", True)


def test_an_export_that_starts_later_passes_only_when_asked(log, folder):
    options = ("--export", folder, "--public-key", log.public)
    (folder / segment_with(log, 1)[0]).unlink()
    assert fault(verify(*options)) == ("segment_missing", 1)
    report = verify(*options, "--from", log.backup_end)
    assert (report["verdict"], report["first"]) == ("intact", log.backup_end + 1)
    assert verify(*options, "--from", log.last + 1)["verdict"] == "unchecked"


@pytest.mark.parametrize(
    "body", [b"", b"junk", gzip.compress(b"[]\n"), gzip.compress(bytes(50_000_000))], ids=len
)
def test_a_malformed_segment_is_exposed(log, folder, body):
    name, first = segment_with(log, 5)
    (folder / name).write_bytes(body)
    assert fault(verify("--export", folder, "--public-key", log.public)) == ("malformed", first)
