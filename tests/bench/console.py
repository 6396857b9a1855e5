"""Times the console's pages on a gateway with 10,000 keys, beside one with 100.

Every key has spend on three days, and one in ten has a budget. Each of these has its entry in the
audit log.
"""

import asyncio
import sys
import time
from contextlib import ExitStack
from decimal import Decimal
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import psutil
from msgspec.structs import asdict

from fairgate.infra.config.load import load_config
from fairgate.infra.store import open_database
from fairgate.records.budgets.rows import put_budget
from fairgate.tenancy.keys import Keys
from fairgate.wire.admin.budgets import NewBudget
from fairgate.wire.admin.keys import NewKey
from tests.e2e.admin.console.history import record, write_history
from tests.e2e.admin.console.visitor import Visitor
from tests.e2e.conftest import Lab
from tests.support.processes import model_block

MAX_MS = 300
FEW = 100
ROUNDS = 7
PAGES = [
    "/ui/",
    "/ui/me",
    "/ui/keys",
    "/ui/keys?search=no-such-key",
    "/ui/keys?after={middle}",
    "/ui/keys/{middle}",
    "/ui/budgets",
    "/ui/spend",
    "/ui/spend?group_by=key",
    "/ui/teams/a1",
    "/ui/audit",
]


async def make_keys(gateway, count):
    config = load_config(gateway.config).config
    db, keys = await open_database(config.store, config.state_dir), []
    for number in range(count):
        owner = "ada" if number < 5 else None
        new = NewKey(("a1", "a2")[number % 2], f"job {number}", owner=owner)
        key, _ = await Keys(db).create("master", new)
        if number % 10 == 0:
            await put_budget(db, "master", NewBudget(kind="key", name=key.id, max_cost=Decimal(5)))
        keys.append(asdict(key))
    await db.close()
    return keys


def furnish(lab, count):
    """An organisation's admin, whose every listing is filtered, and a key from the middle."""
    gateway = lab.gateway(model_block("m", lab.scripted().url))
    admin = gateway.admin
    admin.post("/admin/users", json={"name": "ada"}).raise_for_status()
    admin.put("/admin/users/ada/roles", json={"role": "org_admin", "org": "a"}).raise_for_status()

    keys = asyncio.run(make_keys(gateway, count))
    write_history(gateway, [record(key, day, 0.1) for key in keys for day in range(3)])
    token = admin.post("/admin/users/ada/tokens").json()["token"]
    return gateway, Visitor(gateway, token), keys[count // 2]["id"]


def measure(gateway, visitor, middle, page):
    """The median wait, and the gateway's mean CPU time, in milliseconds."""
    process, url, waits = psutil.Process(gateway.process.pid), page.format(middle=middle), []
    assert visitor.get(url).status == 200
    before = sum(process.cpu_times()[:2])
    for _ in range(ROUNDS):
        began = time.perf_counter()
        visitor.http.get(url).raise_for_status()
        waits.append(time.perf_counter() - began)
    return 1000 * median(waits), 1000 * (sum(process.cpu_times()[:2]) - before) / ROUNDS


@click.command(help=__doc__)
@click.option("--keys", type=click.IntRange(FEW), default=10_000, show_default=True)
def main(keys):
    missed = []
    with TemporaryDirectory() as folder, ExitStack() as stack:
        lab = Lab(Path(folder), stack)
        small, large = furnish(lab, FEW), furnish(lab, keys)
        print(f"{'ms':<32}{f'{FEW} keys':>12}{f'{keys} keys':>12}{'its CPU':>10}")
        for page in PAGES:
            (few, _), (many, cpu) = measure(*small, page), measure(*large, page)
            print(f"{page:<32}{few:>12.0f}{many:>12.0f}{cpu:>10.0f}")
            missed += [page] * (many > MAX_MS)
    print(f"Above {MAX_MS} ms: {', '.join(missed) or 'none'}")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
