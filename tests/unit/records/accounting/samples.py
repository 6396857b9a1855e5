"""Records, and what the tests of accounting do with them."""

from fairgate.records.accounting.record import Record, encode
from fairgate.records.accounting.replay import BatchWriter

# 2026-10-15T00:00:00Z
TIME_MS = 1_792_022_400_000
HALF_LIFE = 3600.0


def record(number=0, **changes):
    fields = {
        "id": f"req_{number:012}",
        "time_ms": TIME_MS,
        "org": "north",
        "team": "optics",
        "key_id": "key_1",
        "model": "small",
        "pool": "gpus",
        "upstream": "node1",
        "route": "chat",
        "status": 200,
        "prompt_tokens": 10,
        "completion_tokens": 5,
        "cached_tokens": 2,
        "cache_write_tokens": 0,
        "cost": 10**11,
        "unit": "gpu_hours",
        "share_usage": 1.0,
        "latency_ms": 12,
        "priority": 0,
        "borrowed": False,
        "stream": True,
        "estimated": False,
    }
    return Record(**fields | changes)


async def store(db, records):
    writer = BatchWriter(db, batch_size=2000, half_life=HALF_LIFE)
    assert await writer.write(encode(records)) == []


async def stored(db):
    return (await db.fetch("SELECT COUNT(*) FROM usage_records"))[0][0]
