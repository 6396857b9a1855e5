"""Verifies a million entries, in a database and in an export, and times appends.

The verifier is the real command. Its memory is compared with what a tenth of the log takes.
"""

import asyncio
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click

from fairgate.infra.config.load import load_config
from fairgate.infra.config.signing_keys import SigningKey
from fairgate.infra.objects import open_bucket
from fairgate.infra.store import open_database
from fairgate.records.audit.anchor import Anchor
from fairgate.records.audit.appending import append, draft
from fairgate.records.audit.events import Event
from fairgate.records.audit.log import AuditLog
from fairgate.records.audit.upkeep import sign_head
from tests.support.minio import Minio, find_minio
from tests.support.postgres import Postgres, find_postgres
from tests.support.processes import model_block, write_config

MAX_SECONDS = 30
MAX_GROWTH = 1.25
PER_CHECKPOINT = 1000
KEY = SigningKey(bytes(32))
# A child's own rusage starts from its parent's peak, so the command reports on itself.
MEASURED = """
import atexit, re, sys
from fairgate.cli import main
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
atexit.register(lambda: print(peak(), file=sys.stderr))
main()
"""


def tool_call(number):
    return Event(
        kind="tool",
        action="tool.call",
        actor=f"key_{number % 50:024x}",
        target="github.search_issues",
        org="north",
        team="optics",
        request_id=f"req_{number * 7919:028x}",
        address=f"192.0.2.{number % 50}",
        detail={"project": "lens", "sha256": f"{number**9 % 2**256:064x}", "bytes": number % 4000},
    )


class Direct:
    """Takes the exporter's place, which is not what is measured."""

    def __init__(self, bucket):
        self._bucket = bucket
        self._last = {}

    async def newest(self, _, prefix):
        return next((item for item in self._last.items() if item[0].startswith(prefix)), None)

    async def read(self, _, key):
        return self._last.get(key)

    async def put(self, _, key, body):
        await self._bucket.create(key, body)
        self._last = {key: body}


async def grow(config, first, last):
    db = await open_database(config.store, config.state_dir)
    for start in range(first, last, PER_CHECKPOINT):
        async with db.transaction() as session:
            await append(session, [draft(tool_call(start + n)) for n in range(PER_CHECKPOINT)])
            await sign_head(session, KEY)
    async with open_bucket(config.export[0]) as bucket:
        anchor = Anchor(db, Direct(bucket), config.export[0])
        while await anchor.advance():
            pass
    await db.close()


async def time_appends(config):
    db = await open_database(config.store, config.state_dir)
    log, times = AuditLog(db), []
    for number in range(500):
        began = time.perf_counter()
        await log.append(tool_call(number))
        times.append(time.perf_counter() - began)
    began = time.perf_counter()
    await asyncio.gather(*(log.append(tool_call(number)) for number in range(5000)))
    rate = 5000 / (time.perf_counter() - began)
    await db.close()
    return f"{median(times) * 1000:.2f} ms alone (median), {rate:,.0f} a second together"


def measure(options, entries):
    command = [sys.executable, "-c", MEASURED, "audit", "verify", "--json", *map(str, options)]
    began = time.perf_counter()
    done = subprocess.run([*command, "--public-key", KEY.public], capture_output=True, check=True)
    seconds = time.perf_counter() - began
    assert json.loads(done.stdout)["entries"] == entries
    return seconds, int(done.stderr.split()[-1]) / 1024


def prepare(stack, on_servers):
    """The configuration's path, and the options of each check."""
    folder = Path(stack.enter_context(TemporaryDirectory()))
    settings = (
        model_block("m", "http://127.0.0.1:1")
        + 'audit {\nanchor = "a"\nsigning_key_file = "k"\n}\n'
    )
    if not on_servers:
        path = write_config(folder, settings + 'export "a" {\nkind = "file"\npath = "a"\n}')
        return path, {"SQLite": ["-c", path], "folder": ["--export", folder / "a"]}
    minio = stack.enter_context(Minio(find_minio()))
    (folder / "dsn").write_text(stack.enter_context(Postgres(find_postgres())).new_database())
    bucket = minio.new_bucket()
    settings += minio.export_block("a", bucket, folder)
    path = write_config(folder, settings + 'store {\nkind = "postgres"\ndsn_file = "dsn"\n}')
    s3 = ["--export", f"s3://{bucket}", "--endpoint", minio.endpoint]
    s3 += ["--access-key-file", folder / "s3.access", "--secret-key-file", folder / "s3.secret"]
    return path, {"PostgreSQL": ["-c", path], "MinIO": s3}


@click.command()
@click.option("--thousands", default=1000, show_default=True, help="Of entries.")
def main(thousands):
    entries, tenth, missed = thousands * 1000, thousands // 10 * 1000, False
    for on_servers in (False, True):
        with ExitStack() as stack:
            path, checks = prepare(stack, on_servers)
            config = load_config(path, check_secrets=False).config
            asyncio.run(grow(config, 0, tenth))
            small = {name: measure(options, tenth)[1] for name, options in checks.items()}
            asyncio.run(grow(config, tenth, entries))
            for name, options in checks.items():
                seconds, memory = measure(options, entries)
                is_met = seconds < MAX_SECONDS and memory < MAX_GROWTH * small[name]
                missed |= not is_met
                click.echo(
                    f"{name}: {entries:,} entries in {seconds:.1f} s and {memory:.0f} MiB"
                    f" ({small[name]:.0f} MiB for a tenth): {'met' if is_met else 'MISSED'}"
                )
            click.echo(f"{next(iter(checks))} append: {asyncio.run(time_appends(config))}")
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
