"""`fairgate statement`, on stores that hold known use and after real requests."""

import asyncio
import csv
import json
import subprocess
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from click.testing import CliRunner

from fairgate.cli import main
from tests.support.processes import FAIRGATE, model_block, write_config
from tests.support.wire import CHAT, body_for
from tests.unit.records.accounting.samples import record, store

HOUR = 10**12
MARCH_MS, APRIL_MS = 1_740_787_200_000, 1_743_465_600_000
MARCH = [
    {"org": "a", "cost": 40 * HOUR, "tags": ("x", "y")},
    {"org": "b", "cost": 10 * HOUR, "time_ms": APRIL_MS - 1},
    {"org": "b", "cost": 20 * HOUR, "borrowed": True},
    {"org": "a", "cost": HOUR, "time_ms": MARCH_MS - 1},
    {"org": "a", "cost": HOUR, "time_ms": APRIL_MS},
]

only_sqlite = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


@pytest.fixture
def run(db, store_settings, tmp_path):
    block = 'store {\nkind = "postgres"\ndsn_file = "dsn"\n}' if store_settings.dsn_file else ""
    settings = f'state_dir = "state"\n{model_block("m", "http://127.0.0.1:1")}{block}'
    config = write_config(tmp_path, settings)

    async def run_statement(*args, use=MARCH, month=("--month", "2025-03")):
        await store(db, [record(n, **{"time_ms": MARCH_MS} | each) for n, each in enumerate(use)])
        args = ["statement", "-c", str(config), *month, *args]
        return await asyncio.to_thread(CliRunner().invoke, main, args, catch_exceptions=False)

    return run_statement


def parsed(result):
    return json.loads(result.stdout, parse_float=Decimal)


async def test_an_allocation_is_split_into_own_use_borrowing_and_idle(run):
    assert (await run("--allocated", "100")).stdout == (
        "100 GPU-hours allocated in 2025-03 (UTC), all pools\n"
        "\n"
        "Organisation    Share  Entitled    Own  Borrowed  GPU-hours\n"
        "a              81.25%     81.25  40.00      0.00      40.00\n"
        "b              18.75%     18.75  10.00     20.00      30.00\n"
        "(idle)                                                30.00\n"
        "(total)       100.00%    100.00  50.00     20.00     100.00\n"
    )
    assert (await run("--allocated", "100", "--format", "parsable2")).stdout == (
        "month|org|share|entitled|own|borrowed|gpu_hours|recorded\n"
        "2025-03|a|0.8125|81.25|40|0|40|40\n"
        "2025-03|b|0.1875|18.75|10|20|30|30\n"
        "2025-03|(idle)|0|0|0|0|30|0\n"
    )


@only_sqlite
async def test_use_beyond_the_allocation_is_scaled_down_and_said_to_be(run):
    document = parsed(await run("--allocated", "10", "--format", "json"))
    assert (document["recorded"], document["idle"], document["scaled"]) == (70, 0, True)
    assert [(row["own"], row["borrowed"], row["recorded"]) for row in document["rows"]] == [
        (Decimal("5.714285714286"), 0, 40),
        (Decimal("1.428571428571"), Decimal("2.857142857143"), 30),
    ]
    result = await run("--allocated", "10", "--format", "csv")
    rows = csv.DictReader(result.stdout.splitlines())
    assert sum(Decimal(row["gpu_hours"]) for row in rows) == 10
    assert "70 GPU-hours, which is more than the 10 allocated" in result.stderr


async def test_what_cannot_be_split_is_named(run):
    use = [
        {"org": "a", "model": "free", "cost": 0},
        {"org": "a", "model": "free", "cost": HOUR},
        {"org": "a", "model": "failed", "cost": 0, "prompt_tokens": 0, "completion_tokens": 0},
        {"org": "a", "model": "hosted", "pool": "", "unit": "usd", "cost": 5 * HOUR // 2},
        {"org": "gone", "model": "alone", "pool": "", "cost": 2 * HOUR},
    ]
    document = parsed(await run("--allocated", "10", "--format", "json", use=use))
    assert {row["org"]: row["gpu_hours"] for row in document["rows"]} == {"a": 1, "b": 0, "gone": 2}
    assert document["idle"] == 7
    phrases = ["no price: 1, on free.", "2.5 USD, on hosted.", "own use: alone.", "no share: gone."]
    for phrase, note in zip(phrases, document["notes"], strict=True):
        assert phrase in note


@only_sqlite
async def test_a_pool_is_configured_or_has_history(run):
    use = [*MARCH, {"org": "a", "pool": "retired", "cost": 3 * HOUR}]
    for pool, recorded in [("gpus", 70), ("retired", 3), ("", 73)]:
        result = await run("--allocated", "100", "--pool", pool, "--format", "json", use=use)
        assert parsed(result)["recorded"] == recorded
    mistyped = await run("--allocated", "100", "--pool", "gpu")
    assert (mistyped.exit_code, mistyped.stdout) == (2, "")
    assert "not a configured pool (gpus)" in mistyped.stderr


@only_sqlite
async def test_the_default_month_is_named_and_doubtful_hours_are_refused(run):
    document = parsed(await run("--allocated", "100", "--format", "json", month=(), use=[]))
    assert document["idle"] == 100
    assert f"this is for {document['month']}" in document["notes"][0]
    assert "No request was recorded" in document["notes"][1]
    refused = await run("--allocated", "5,952")
    assert refused.exit_code == 2
    assert "--allocated: allocated is ambiguous: 5,952 may be 5952 or 5.952" in refused.stderr


def test_a_statement_agrees_with_the_running_gateway(lab):
    gateway = lab.gateway(model_block("m", lab.scripted().url))
    for team in ("a1", "b1", "b1"):
        assert gateway.post(CHAT, body_for(CHAT), gateway.key(team)).is_success
    spent = {row["org"]: Decimal(str(row["gpu_hours"])) for row in gateway.spend(group_by="org")}
    command = [*FAIRGATE, "statement", "-c", gateway.config, "--allocated=1", "--format=json"]
    command.append(f"--month={datetime.now(UTC):%Y-%m}")
    document = parsed(subprocess.run(command, capture_output=True, check=True))
    assert {row["org"]: row["own"] for row in document["rows"]} == spent
    assert document["idle"] == 1 - sum(spent.values()) < 1
    assert "is not over" in document["notes"][0]
