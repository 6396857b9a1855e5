"""Past usage, written into a gateway's store the way the gateway writes it."""

import asyncio
from time import time
from uuid import uuid4

from fairgate.infra.config.load import load_config
from fairgate.infra.store import open_database
from fairgate.records.accounting.ledger import Ledger
from fairgate.records.accounting.record import Record


def record(key, days_ago, cost, *, model="m", unit="gpu_hours", tokens=1000, borrowed=False):
    """`key` is as the admin API shows it."""
    return Record(
        id=f"req_{uuid4().hex}",
        time_ms=int((time() - days_ago * 86_400) * 1000),
        org=key["org"],
        team=key["team"],
        key_id=key["id"],
        user_id=key["owner_id"] or "",
        project=key["project"] or "",
        model=model,
        pool="gpus" if unit == "gpu_hours" else "",
        upstream="u0",
        route="chat",
        status=200,
        prompt_tokens=tokens,
        completion_tokens=tokens // 10,
        cached_tokens=0,
        cache_write_tokens=0,
        cost=int(cost * 10**12),
        unit=unit,
        share_usage=0,
        latency_ms=900,
        priority=0,
        borrowed=borrowed,
        stream=True,
        estimated=False,
    )


def write_history(gateway, records):
    async def write():
        config = load_config(gateway.config).config
        db = await open_database(config.store, config.state_dir)
        half_life = config.fairshare.half_life
        ledger = Ledger(db, journal_dir=None, settings=config.store, half_life=half_life)
        await ledger.start()
        for number, each in enumerate(records):
            ledger.add(each)
            if number % 10_000 == 0:
                await ledger.flush()
        await ledger.flush()
        await ledger.close()
        await db.close()

    asyncio.run(write())
