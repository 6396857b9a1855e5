import asyncio
import json
from decimal import Decimal

import pytest
from click.testing import CliRunner

from fairgate.cli.reports import export
from fairgate.records.accounting.journal import Journal
from fairgate.records.accounting.record import encode
from fairgate.records.accounting.reports import (
    parse_query,
    render,
    spend,
    totals,
    user_ids,
    with_user_names,
)
from fairgate.wire.errors import ApiError
from tests.unit.records.accounting.samples import TIME_MS, record, store

OCTOBER = ["--from", "2026-10-01", "--to", "2026-11-01"]
TOTALS = "requests,prompt_tokens,completion_tokens,cached_tokens,gpu_hours,usd,estimated"
CONFIG = """
state_dir       = "state"
master_key_file = "absent.key"
cache_isolation = "none"
store {
  %s
}
org "north" {
  team "optics" {}
}
model "small" {
  upstream "node1" {
    base_url = "http://127.0.0.1:1"
  }
}
"""


async def rows(db, group_by=None, start="2026-10-01", end="2026-11-01"):
    query = parse_query(start=start, end=end, group_by=group_by, format=None)
    return json.loads(render(await spend(db, query), "json"), parse_float=Decimal)["rows"]


def run_export(*args):
    return CliRunner().invoke(export, args, catch_exceptions=False)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def test_totals_are_exact_and_units_stay_apart(db):
    hosted = record(3, unit="usd", cost=1_063_761_250_000, estimated=True, status=499)
    await store(db, [record(0), record(1), record(2), hosted, record(4, team="Zoology")])
    zoology, optics = await rows(db)
    assert (zoology["team"], zoology["usd"]) == ("Zoology", 0)
    assert optics == {
        "org": "north",
        "team": "optics",
        "requests": 4,
        "prompt_tokens": 40,
        "completion_tokens": 20,
        "cached_tokens": 8,
        "gpu_hours": Decimal("0.3"),
        "usd": Decimal("1.06376125"),
        "estimated": 1,
    }


async def test_sums_may_exceed_64_bits(db):
    await store(db, [record(n, cost=2**63 - 1, prompt_tokens=2**31 - 1) for n in range(1000)])
    (row,) = await rows(db)
    assert row["gpu_hours"] * 10**12 == 1000 * (2**63 - 1)
    assert row["prompt_tokens"] == 1000 * (2**31 - 1)


async def test_a_period_includes_its_start_and_not_its_end(db):
    offsets = [-1, 0, 999, 1000]
    await store(db, [record(n, time_ms=TIME_MS + offsets[n], cost=10**n) for n in range(4)])
    (row,) = await rows(db, start="2026-10-15", end="2026-10-15T00:00:01Z")
    assert row["gpu_hours"] * 10**12 == 110
    assert await rows(db, start="0001-01-01", end="2026-10-14T23:59:59.999Z") == []


async def test_reports_group_by_every_field_within_a_bound_on_rows(db, monkeypatch):
    await store(db, [record(0), record(1, key_id="key_2", project="lens", pool="")])
    found = await rows(db, "key,pool,model,project,team,org")
    assert [list(row.values())[:6] for row in found] == [
        ["key_1", "gpus", "small", "", "optics", "north"],
        ["key_2", "", "small", "lens", "optics", "north"],
    ]
    monkeypatch.setattr(totals, "MAX_ROWS", 1)
    assert len(await rows(db, "org")) == 1
    with pytest.raises(ApiError) as caught:
        await rows(db, "key")
    assert (caught.value.status, caught.value.param) == (400, "group_by")


async def test_days_are_dates_and_borrowed_is_a_boolean(db):
    await store(db, [record(0), record(1, borrowed=True, time_ms=TIME_MS - 1)])
    found = await rows(db, "day,borrowed")
    assert [(row["day"], row["borrowed"]) for row in found] == [
        ("2026-10-14", True),
        ("2026-10-15", False),
    ]


async def test_users_get_their_names_and_are_sorted_by_them(db):
    owners = ["", "usr_1", "usr_2", "usr_gone"]
    await store(db, [record(n, user_id=owner, team="usr_1") for n, owner in enumerate(owners)])
    query = parse_query(start="2026-10-01", end="2026-11-01", group_by="team,user", format=None)
    report = await spend(db, query)
    assert user_ids(report) == set(owners[1:])
    named = with_user_names(report, {"usr_1": "zoe", "usr_2": "ada"})
    assert [line.group for line in named.rows] == [
        ("usr_1", name) for name in ("", "ada", "usr_gone", "zoe")
    ]


async def test_export_includes_orphaned_and_live_journals(db, store_settings, tmp_path):
    block = 'kind = "postgres"\n  dsn_file = "dsn"' if store_settings.dsn_file else ""
    (tmp_path / "gateway.hcl").write_text(CONFIG % block)
    await store(db, [record(0)])
    folder = tmp_path / "state" / "journal"
    dead, live = Journal(folder), Journal(folder)
    dead.append(encode([record(0), record(1)]), 2)
    dead.close()
    live.append(encode([record(2)]) + b'{"id":"being writ', 1)

    for args in ([], ["-c", "gateway.hcl"]):
        result = await asyncio.to_thread(run_export, *OCTOBER, *args)
        assert result.output == f"org,team,{TOTALS}\nnorth,optics,3,30,15,6,0.3,0,0\n"
    assert sorted(path.suffix for path in folder.iterdir()) == [".jsonl", ".lock"]
    live.close()


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
async def test_export_needs_no_configuration(db, tmp_path):
    await store(db, [record()])
    (tmp_path / ".fairgate").symlink_to("state")
    for args in ([], ["--state-dir", "state"]):
        options = ["--group-by", "model", "--format", "parsable2", *args]
        result = await asyncio.to_thread(run_export, *OCTOBER, *options)
        assert result.output.splitlines()[1:] == ["small|1|10|5|2|0.1|0|0"]


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
async def test_export_names_users(db):
    async with db.transaction() as session:
        await session.execute(
            "INSERT INTO users (id, name, created_by, created_ms) VALUES ('usr_1', 'ada', '', 0)"
        )
    await store(db, [record(0, user_id="usr_1"), record(1, user_id="usr_gone")])
    result = await asyncio.to_thread(run_export, *OCTOBER, "--state-dir=state", "--group-by=user")
    assert [line.split(",")[0] for line in result.output.splitlines()] == [
        "user",
        "ada",
        "usr_gone",
    ]


@pytest.mark.parametrize(
    ("block", "args", "message"),
    [
        (None, [], "no store to read at .fairgate/fairgate.db"),
        ("", [], "no store to read"),
        ('kind = "memory"', [], "only inside its gateway"),
        ('kind = "postgres"\n  dsn_file = "absent.dsn"', [], "absent.dsn"),
        (None, ["--from", "October"], "--from"),
        (None, ["--group-by", "colour"], "--group-by"),
        ("", ["-c", "gateway.hcl", "--state-dir", "state"], "not both"),
    ],
)
def test_export_refuses_clearly_and_creates_nothing(tmp_path, block, args, message):
    if block is not None:
        (tmp_path / "gateway.hcl").write_text(CONFIG % block)
    result = run_export(*args)
    assert result.exit_code != 0
    assert message in result.output
    assert {path.name for path in tmp_path.iterdir()} <= {"gateway.hcl"}
