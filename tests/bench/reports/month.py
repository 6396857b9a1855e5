"""A made-up month of usage, generated and rolled up inside PostgreSQL."""

from datetime import UTC, datetime

from fairgate.records.accounting.record import Record, encode
from fairgate.records.accounting.replay import BatchWriter
from fairgate.records.accounting.rollups import DAY_MS, HALF, SCOPE_DAYS, USAGE_DAYS, ceiling_ms

START_MS = ceiling_ms(datetime(2026, 9, 1, tzinfo=UTC))
DAYS, ORGS, TEAMS, USERS, KEYS, MODELS, TAGS = 30, 8, 80, 1000, 2000, 12, 20
# Every day starts with each key using two models, both within its share and beyond it. That fills
# the roll-ups whatever the number of records. The rest of the day favours some keys.
ROUND = KEYS * 4
TIMEOUT = 1800

# The tags come out sorted, as the ledger stores them.
_RECORDS = f"""
INSERT INTO usage_records (time_ms, id, org, team, project, key_id, user_id, model, pool, unit,
    tags, borrowed, prompt_tokens, completion_tokens, cached_tokens, cache_write_tokens, cost,
    estimated, upstream, route, status, share_usage, latency_ms, priority, stream)
SELECT $1::bigint + n * {DAY_MS} / $2::bigint, 'req_' || lpad(to_hex(noise), 24, '0'),
    'org-' || key % {ORGS}, 'team-' || key % {TEAMS},
    CASE WHEN key % 3 = 0 THEN '' ELSE 'project-' || key % 3 END,
    'key_' || lpad(key::text, 16, '0'), 'usr_' || lpad((key % {USERS})::text, 16, '0'),
    'model-' || model, CASE WHEN model = 0 THEN '' ELSE 'pool-' || model % 2 END,
    CASE WHEN model = 0 THEN 'usd' ELSE 'gpu_hours' END,
    CASE key / 7 % 4 WHEN 0 THEN 'course-' || key % {TAGS // 2}
        WHEN 1 THEN 'course-' || key % {TAGS // 2} || ',grant-' || key / 10 % {TAGS // 2}
        ELSE '' END,
    turn / {KEYS * 2} = 1, noise % 50000, noise % 2003, noise % 50000 / 2, 0,
    CASE WHEN noise % 1009 = 0 THEN 0 ELSE noise % 50000 * 170000 + noise % 2003 * 1900000 END,
    noise % 97 = 0, 'node-' || noise % 8, 'chat', 200, 0, noise % 9001, 0, TRUE
FROM generate_series(0, $2::bigint - 1) AS n,
    LATERAL (SELECT hashint8extended(n, $1::bigint) & {2**62 - 1} AS noise OFFSET 0) AS a,
    LATERAL (SELECT CASE WHEN n < {ROUND} THEN n
        ELSE (noise % {KEYS}) * (noise / {KEYS} % {KEYS}) / {KEYS} + noise / 9999991 % 4 * {KEYS}
        END AS turn OFFSET 0) AS b,
    LATERAL (SELECT turn % {KEYS} AS key,
        (turn % {KEYS} / 3 + turn / {KEYS} % 2 * 5) % {MODELS} AS model OFFSET 0) AS c
"""
_ALIKE = "org, team, project, key_id, user_id, model, pool, unit"
_COUNTS = "SUM(requests), SUM(prompt), SUM(completion), SUM(cached), SUM(estimated), SUM(unpriced)"
_SUMS = f"{_COUNTS}, div(SUM(cost), {HALF}), mod(SUM(cost), {HALF})"
_ROLLUPS = f"""
WITH alike AS MATERIALIZED (
    SELECT $1::bigint AS day_ms, {_ALIKE}, borrowed, tags, COUNT(*) AS requests,
        SUM(prompt_tokens) AS prompt, SUM(completion_tokens) AS completion,
        SUM(cached_tokens) AS cached, COUNT(*) FILTER (WHERE estimated) AS estimated,
        COUNT(*) FILTER (WHERE cost = 0 AND prompt_tokens + completion_tokens > 0) AS unpriced,
        SUM(cost) AS cost
    FROM usage_records WHERE time_ms >= $1 AND time_ms < $1 + {DAY_MS}
    GROUP BY {_ALIKE}, borrowed, tags
), for_reports AS (
    INSERT INTO usage_days ({", ".join(USAGE_DAYS.columns)})
    SELECT day_ms, {_ALIKE}, tag, borrowed, place = 1, {_SUMS}
    FROM alike, regexp_split_to_table(tags, ',') WITH ORDINALITY AS listed (tag, place)
    GROUP BY day_ms, {_ALIKE}, tag, borrowed, place = 1
)
INSERT INTO scope_days ({", ".join(SCOPE_DAYS.columns)})
SELECT kind, name, day_ms, model, unit, {_SUMS}
FROM alike, LATERAL (
    VALUES ('org', org), ('team', team), ('key', key_id),
        ('project', team || '/' || NULLIF(project, ''))
    UNION ALL SELECT 'tag', unnest(string_to_array(tags, ','))
) AS scopes (kind, name)
WHERE name IS NOT NULL GROUP BY kind, name, day_ms, model, unit
"""


async def bulk_load(db, per_day, days=DAYS):
    for day_ms in range(START_MS, START_MS + days * DAY_MS, DAY_MS):
        async with db.transaction(TIMEOUT) as session:
            await session.script("SET LOCAL work_mem = '64MB'; SET LOCAL jit = off")
            await session.execute(_RECORDS, day_ms, per_day)
            await session.execute(_ROLLUPS, day_ms)


async def copy_through_the_ledger(source, target):
    fields = Record.__struct_fields__
    rows = await source.scan(f"SELECT {', '.join(fields)} FROM usage_records ORDER BY time_ms")
    records = [Record(**dict(zip(fields, row, strict=True))) for row in rows]
    for record in records:
        record.tags = tuple(filter(None, record.tags.split(",")))
    refused = await BatchWriter(target, batch_size=2000, half_life=3600).write(encode(records))
    assert not refused


async def rollups(db):
    return [sorted(await db.scan(f"SELECT * FROM {t.name}")) for t in (USAGE_DAYS, SCOPE_DAYS)]
