BEGIN TRANSACTION;
CREATE TABLE admin_tokens (
    id            TEXT NOT NULL PRIMARY KEY,
    user_id       TEXT NOT NULL REFERENCES users (id),
    name          TEXT NOT NULL,
    prefix        TEXT NOT NULL,
    secret_sha256 TEXT NOT NULL UNIQUE,
    created_ms    BIGINT NOT NULL,
    revoked_ms    BIGINT
);
CREATE TABLE alert_deliveries (
    key      TEXT NOT NULL REFERENCES alerts (key) ON DELETE CASCADE,
    channel  TEXT NOT NULL,
    due_ms   BIGINT NOT NULL,
    attempts INTEGER NOT NULL DEFAULT 0,
    settled  TEXT NOT NULL DEFAULT '',  -- recipients that need no further attempt, between spaces
    PRIMARY KEY (key, channel)
);
CREATE TABLE alerts (
    key       TEXT NOT NULL PRIMARY KEY,
    kind      TEXT NOT NULL,
    subject   TEXT NOT NULL,
    details   TEXT NOT NULL,  -- a JSON object
    raised_ms BIGINT NOT NULL
);
INSERT INTO "alerts" VALUES('export_failed:local:refused:499497','export_failed','Export "local" is held up: /tmp/tmpxzp924e2/gateway/out/requests/log/2026/12/25: not a directory','{"export":"local","cause":"refused"}',1798190024476);
CREATE TABLE allowlists (
    kind  TEXT NOT NULL,
    name  TEXT NOT NULL,
    cidrs TEXT NOT NULL,
    PRIMARY KEY (kind, name)
);
CREATE TABLE api_keys (
    id           TEXT NOT NULL PRIMARY KEY,
    team         TEXT NOT NULL REFERENCES teams (name),
    project      TEXT,
    owner_id     TEXT REFERENCES users (id),
    name         TEXT NOT NULL,
    prefix       TEXT NOT NULL,
    class        TEXT NOT NULL,
    rpm          BIGINT NOT NULL,
    tpm          BIGINT NOT NULL,
    max_inflight BIGINT NOT NULL,
    tags         TEXT NOT NULL,
    policy       TEXT,
    guardrails   TEXT NOT NULL DEFAULT '[]',
    created_ms   BIGINT NOT NULL,
    expires_ms   BIGINT,
    revoked_ms   BIGINT,
    FOREIGN KEY (team, project) REFERENCES projects (team, name)
);
INSERT INTO "api_keys" VALUES('key_066371bd78032b5ccd82de79','a1',NULL,NULL,'','fg-xWnI','interactive',0,0,0,'[]',NULL,'[]',1798190021478,NULL,NULL);
CREATE TABLE audit_addresses (
    id       TEXT NOT NULL PRIMARY KEY,
    actor    TEXT NOT NULL,
    address  TEXT NOT NULL,
    last_seq BIGINT NOT NULL,
    UNIQUE (actor, address)
);
INSERT INTO "audit_addresses" VALUES('addr_4982b33632fc35fb03f6','master','127.0.0.1',5);
CREATE TABLE audit_checkpoints (
    seq       BIGINT NOT NULL PRIMARY KEY,
    hash      TEXT NOT NULL,
    previous  BIGINT NOT NULL,
    time_ms   BIGINT NOT NULL,
    key       TEXT NOT NULL,
    next_key  TEXT NOT NULL,
    signature TEXT NOT NULL
);
INSERT INTO "audit_checkpoints" VALUES(2,'d056b044d799711d410ca68aae9c21bc366522a895b04fca09232cd841e76242',0,1798190021093,'vHy8tWNjdfodgkNNRmck2SN39TuYBpXdSdJtDOEiBaU=','','KsvI2l9eoUwB4c54+4Dd5gQVYwBVHYv/cBpGJapZaFUAmuJhL25mlmxkFffly6K7cqnuyHcgMxLgv3bniW66BQ==');
INSERT INTO "audit_checkpoints" VALUES(6,'eb2388c28f5a61e1e0160840a4b285c880d818d4e43bc3c01dfca917749a1166',2,1798190021883,'vHy8tWNjdfodgkNNRmck2SN39TuYBpXdSdJtDOEiBaU=','','U8OGbkREFv7ZNIWyxuSFlF7SJnvZr1jNT0k2ZvqTuVewNaJv723bIXvNfyAYYqABtr1NWiLLtqwWDSLGSbYjCA==');
INSERT INTO "audit_checkpoints" VALUES(7,'cc9438270a5c671791e7fa8529c355b242904a2d6798c7a5faa84b16f391ab51',6,1798190024483,'vHy8tWNjdfodgkNNRmck2SN39TuYBpXdSdJtDOEiBaU=','','7gBwtL17ojWiwzRSyxqdF2egBpmkjF+N1ofk2hUfThg+yaXFOyBcTehYGU+/MqX3zJ92lfmHSy5spW0ulNmEAA==');
CREATE TABLE audit_entries (
    seq        INTEGER /*postgres BIGINT*/ NOT NULL PRIMARY KEY,
    time_ms    BIGINT NOT NULL,
    kind       TEXT NOT NULL,
    action     TEXT NOT NULL,
    change     TEXT NOT NULL,
    actor      TEXT NOT NULL,
    target     TEXT NOT NULL,
    org        TEXT NOT NULL,
    team       TEXT NOT NULL,
    request_id TEXT NOT NULL,
    address_id TEXT NOT NULL,
    status     BIGINT NOT NULL,
    detail     TEXT NOT NULL,
    hash       TEXT NOT NULL
);
INSERT INTO "audit_entries" VALUES(1,1798190020035,'system','tenants.synced','','configuration','tenants','','','','',0,'{"before":{"orgs":[],"teams":{}},"after":{"orgs":["a","b"],"teams":{"a1":"a","a2":"a","b1":"b"}}}','3e4f637d2160bb63006836e4f36001e3ccb0f61dcb335f1655a82ebb44f3be50');
INSERT INTO "audit_entries" VALUES(2,1798190021083,'system','gateway.started','','gateway','','','','','',0,'{"version":"0.1.0","changes":{"audit.anchor":{"before":null,"after":"anchors"},"audit.checkpoint_interval":{"before":null,"after":300},"audit.prune_interval":{"before":null,"after":86400},"audit.signing_key_file":{"before":null,"after":"file:[withheld]"},"auth_failures_per_minute":{"before":null,"after":60},"budget_hold_tokens":{"before":null,"after":4096},"budget_tokens_daily":{"before":null,"after":0},"budget_usd_daily":{"before":null,"after":"0"},"cache_isolation":{"before":null,"after":"org"},"cache_salt_key_file":{"before":null,"after":"file:[withheld]"},"export":{"before":null,"after":["anchors","local"]},"export[anchors].kind":{"before":null,"after":"file"},"export[anchors].path":{"before":null,"after":"/tmp/tmpxzp924e2/gateway/anchors"},"export[anchors].path_style":{"before":null,"after":false},"export[anchors].prefix":{"before":null,"after":""},"export[anchors].queue_bytes":{"before":null,"after":268435456},"export[anchors].queue_size":{"before":null,"after":1024},"export[anchors].region":{"before":null,"after":"us-east-1"},"export[local].kind":{"before":null,"after":"file"},"export[local].path":{"before":null,"after":"/tmp/tmpxzp924e2/gateway/out"},"export[local].path_style":{"before":null,"after":false},"export[local].prefix":{"before":null,"after":""},"export[local].queue_bytes":{"before":null,"after":268435456},"export[local].queue_size":{"before":null,"after":1024},"export[local].region":{"before":null,"after":"us-east-1"},"fairshare.half_life":{"before":null,"after":604800},"health.breaker_failures":{"before":null,"after":5},"health.cooldown":{"before":null,"after":10},"health.hosted_interval":{"before":null,"after":60},"health.interval":{"before":null,"after":5},"health.timeout":{"before":null,"after":2},"key_cache_ttl":{"before":null,"after":30},"limits.connect_timeout":{"before":null,"after":5},"limits.drain_timeout":{"before":null,"after":25},"limits.idle_timeout":{"before":null,"after":120},"limits.max_audio_bytes":{"before":null,"after":26214400},"limits.max_body_bytes":{"before":null,"after":33554432},"limits.max_header_bytes":{"before":null,"after":16384},"limits.max_request_duration":{"before":null,"after":3600},"limits.max_response_bytes":{"before":null,"after":67108864},"limits.read_header_timeout":{"before":null,"after":10},"limits.read_timeout":{"before":null,"after":60},"limits.stream_keep_alive":{"before":null,"after":15},"limits.write_timeout":{"before":null,"after":60},"listen":{"before":null,"after":"127.0.0.1:0"},"log.access":{"before":null,"after":false},"log.format":{"before":null,"after":"text"},"log.level":{"before":null,"after":"info"},"logging":{"before":null,"after":["log"]},"logging[log].batch_interval":{"before":null,"after":60},"logging[log].batch_records":{"before":null,"after":1},"logging[log].content":{"before":null,"after":false},"logging[log].destination":{"before":null,"after":"local"},"logging[log].lock":{"before":null,"after":false},"logging[log].max_content_bytes":{"before":null,"after":1048576},"logging[log].teams":{"before":null,"after":["a1"]},"master_key_file":{"before":null,"after":"file:[withheld]"},"mcp.list_ttl":{"before":null,"after":60},"mcp.list_wait":{"before":null,"after":3},"mcp.separator":{"before":null,"after":"."},"model":{"before":null,"after":["m"]},"model[m].cache_markers":{"before":null,"after":false},"model[m].class":{"before":null,"after":"interactive"},"model[m].cost.audio_per_hour":{"before":null,"after":"0"},"model[m].cost.cached_per_mtok":{"before":null,"after":"0.1"},"model[m].cost.input_per_mtok":{"before":null,"after":"1"},"model[m].cost.output_per_mtok":{"before":null,"after":"10"},"model[m].cost.unit":{"before":null,"after":"gpu_hours"},"model[m].key_file":{"before":null,"after":"file:[withheld]"},"model[m].pool":{"before":null,"after":"gpus"},"model[m].thinking_budgets":{"before":null,"after":false},"model[m].upstream":{"before":null,"after":["u0"]},"model[m].upstream[u0].base_url":{"before":null,"after":"http://127.0.0.1:38777"},"model[m].upstream[u0].kind":{"before":null,"after":"vllm"},"model[m].upstream_model":{"before":null,"after":"served"},"org":{"before":null,"after":["a","b"]},"org[a].share":{"before":null,"after":"0.8125"},"org[a].team":{"before":null,"after":["a1","a2"]},"org[b].share":{"before":null,"after":"0.1875"},"org[b].team":{"before":null,"after":["b1"]},"pool":{"before":null,"after":["gpus"]},"pool[gpus].capacity":{"before":null,"after":16},"pool[gpus].max_wait":{"before":null,"after":240},"pool[gpus].max_waiting":{"before":null,"after":10000},"pool[gpus].max_waiting_bytes":{"before":null,"after":536870912},"pool[gpus].overcommit":{"before":null,"after":1.0},"pool[gpus].reclaim":{"before":null,"after":"engine"},"pool[gpus].reclaim_grace":{"before":null,"after":5},"rate_limit_burst":{"before":null,"after":0},"rate_limit_rpm":{"before":null,"after":0},"retries":{"before":null,"after":2},"retry_backoff":{"before":null,"after":0.1},"retry_max_wait":{"before":null,"after":10},"state_dir":{"before":null,"after":"/tmp/tmpxzp924e2/gateway/state"},"store.batch_size":{"before":null,"after":2000},"store.budget_refresh":{"before":null,"after":10},"store.fail_closed":{"before":null,"after":true},"store.kind":{"before":null,"after":"sqlite"},"store.queue_size":{"before":null,"after":100000},"tags.header":{"before":null,"after":"X-Fairgate-Tags"}}}','d056b044d799711d410ca68aae9c21bc366522a895b04fca09232cd841e76242');
INSERT INTO "audit_entries" VALUES(3,1798190021481,'admin','POST /admin/keys','key.created','master','/admin/keys','a','a1','req_01a2ac7a3b622cfdc600508edb94','addr_4982b33632fc35fb03f6',201,'{"roles":[{"role":"proxy_admin","org":null,"team":null}],"body":{"team":"a1"},"subject":"key_066371bd78032b5ccd82de79","before":null,"after":{"id":"key_066371bd78032b5ccd82de79","org":"a","team":"a1","project":null,"owner":null,"owner_id":null,"name":"","prefix":"fg-xWnI","class":"interactive","rpm":0,"tpm":0,"max_inflight":0,"policy":null,"tags":[],"guardrails":[],"created_at":"2026-12-25T09:13:41.478000Z","expires_at":null,"revoked_at":null,"rotation":null}}','272c1fedabbbfa8962057df2ed8b5a093be3c734de644f3e6fd918284a7e6f83');
INSERT INTO "audit_entries" VALUES(4,1798190021501,'admin','PUT /admin/budgets','budget.set','master','/admin/budgets','a','a1','req_01a2ac7a3b7bac9d7f9f1df51a43','addr_4982b33632fc35fb03f6',200,'{"roles":[{"role":"proxy_admin","org":null,"team":null}],"body":{"kind":"team","name":"a1","max_cost":100},"subject":"budget team a1","before":null,"after":{"kind":"team","name":"a1","model":"","unit":"gpu_hours","period":"month","max_cost":100,"soft_limit":null,"increase":null,"increase_expires_at":null}}','3828c94c2ddf120b8c9d976916c36292a7c579483cf7e61a54f3ecf306674e79');
INSERT INTO "audit_entries" VALUES(5,1798190021515,'admin','POST /admin/users','user.created','master','/admin/users','','','req_01a2ac7a3b840b007c816d93d237','addr_4982b33632fc35fb03f6',201,'{"roles":[{"role":"proxy_admin","org":null,"team":null}],"body":{"name":"[withheld]"},"subject":"usr_fc7881e399fb541a22d4284a","before":null,"after":{"disabled":false}}','86151b9453f20ea7dcd379b5a41718ccd775d7ee9c492b7668b78f6c87774650');
INSERT INTO "audit_entries" VALUES(6,1798190021879,'system','gateway.stopped','','gateway','','','','','',0,'null','eb2388c28f5a61e1e0160840a4b285c880d818d4e43bc3c01dfca917749a1166');
INSERT INTO "audit_entries" VALUES(7,1798190024475,'system','gateway.started','','gateway','','','','','',0,'{"version":"0.1.0","changes":{}}','cc9438270a5c671791e7fa8529c355b242904a2d6798c7a5faa84b16f391ab51');
CREATE TABLE audit_state (
    pruned_through BIGINT NOT NULL,
    configuration  TEXT NOT NULL
);
INSERT INTO "audit_state" VALUES(0,'{"listen":["127.0.0.1:0","ff69fe1f"],"state_dir":["/tmp/tmpxzp924e2/gateway/state","c3055777"],"master_key_file":["file:[withheld]","caaaa12a"],"cache_isolation":["org","e87cb45c"],"cache_salt_key_file":["file:[withheld]","2f72920a"],"retries":[2,"d4735e3a"],"retry_backoff":[0.1,"14be4b45"],"retry_max_wait":[10,"4a44dc15"],"key_cache_ttl":[30,"624b60c5"],"auth_failures_per_minute":[60,"39fa9ec1"],"rate_limit_rpm":[0,"5feceb66"],"rate_limit_burst":[0,"5feceb66"],"budget_usd_daily":["0","5feceb66"],"budget_tokens_daily":[0,"5feceb66"],"budget_hold_tokens":[4096,"8b926d75"],"log.format":["text","982d9e3e"],"log.level":["info","06271baf"],"log.access":[false,"60a33e6c"],"tags.header":["X-Fairgate-Tags","7fa6f440"],"store.kind":["sqlite","0cd86668"],"store.queue_size":[100000,"3bb78535"],"store.fail_closed":[true,"3cbc87c7"],"store.budget_refresh":[10,"4a44dc15"],"store.batch_size":[2000,"81a83544"],"fairshare.half_life":[604800,"70db4217"],"limits.max_body_bytes":[33554432,"b58906a0"],"limits.max_audio_bytes":[26214400,"ddce3b5b"],"limits.max_header_bytes":[16384,"ca902d4a"],"limits.max_response_bytes":[67108864,"2b3c03c5"],"limits.read_header_timeout":[10,"4a44dc15"],"limits.read_timeout":[60,"39fa9ec1"],"limits.write_timeout":[60,"39fa9ec1"],"limits.idle_timeout":[120,"2abaca49"],"limits.connect_timeout":[5,"ef2d127d"],"limits.stream_keep_alive":[15,"e629fa65"],"limits.max_request_duration":[3600,"8b34042b"],"limits.drain_timeout":[25,"b7a56873"],"health.interval":[5,"ef2d127d"],"health.timeout":[2,"d4735e3a"],"health.cooldown":[10,"4a44dc15"],"health.breaker_failures":[5,"ef2d127d"],"health.hosted_interval":[60,"39fa9ec1"],"audit.signing_key_file":["file:[withheld]","e666cefc"],"audit.checkpoint_interval":[300,"983bd614"],"audit.anchor":["anchors","197129ae"],"audit.prune_interval":[86400,"b045dd9c"],"mcp.separator":[".","cdb4ee2a"],"mcp.list_ttl":[60,"39fa9ec1"],"mcp.list_wait":[3,"4e074085"],"org":[["a","b"],""],"org[a].share":["0.8125","ac76cf56"],"org[a].team":[["a1","a2"],""],"org[b].share":["0.1875","1a22409d"],"org[b].team":[["b1"],""],"pool":[["gpus"],""],"pool[gpus].capacity":[16,"b17ef6d1"],"pool[gpus].overcommit":[1.0,"d0ff5974"],"pool[gpus].reclaim":["engine","ed9f6f25"],"pool[gpus].reclaim_grace":[5,"ef2d127d"],"pool[gpus].max_wait":[240,"6af1f692"],"pool[gpus].max_waiting":[10000,"39e5b483"],"pool[gpus].max_waiting_bytes":[536870912,"4588d710"],"model":[["m"],""],"model[m].upstream_model":["served","8fe88bf0"],"model[m].pool":["gpus","c6bdb678"],"model[m].class":["interactive","0eb42ac4"],"model[m].key_file":["file:[withheld]","e9f18930"],"model[m].cache_markers":[false,"60a33e6c"],"model[m].thinking_budgets":[false,"60a33e6c"],"model[m].cost.unit":["gpu_hours","1cdc1f53"],"model[m].cost.input_per_mtok":["1","6b86b273"],"model[m].cost.output_per_mtok":["10","4a44dc15"],"model[m].cost.cached_per_mtok":["0.1","14be4b45"],"model[m].cost.audio_per_hour":["0","5feceb66"],"model[m].upstream":[["u0"],""],"model[m].upstream[u0].base_url":["http://127.0.0.1:38777","9c3cf2b5"],"model[m].upstream[u0].kind":["vllm","ec8207a3"],"export":[["anchors","local"],""],"export[anchors].kind":["file","3b9c358f"],"export[anchors].path":["/tmp/tmpxzp924e2/gateway/anchors","1d5d0994"],"export[anchors].region":["us-east-1","487d6534"],"export[anchors].path_style":[false,"60a33e6c"],"export[anchors].prefix":["","e3b0c442"],"export[anchors].queue_size":[1024,"e39eef82"],"export[anchors].queue_bytes":[268435456,"510f6830"],"export[local].kind":["file","3b9c358f"],"export[local].path":["/tmp/tmpxzp924e2/gateway/out","a8b1a098"],"export[local].region":["us-east-1","487d6534"],"export[local].path_style":[false,"60a33e6c"],"export[local].prefix":["","e3b0c442"],"export[local].queue_size":[1024,"e39eef82"],"export[local].queue_bytes":[268435456,"510f6830"],"logging":[["log"],""],"logging[log].teams":[["a1"],"1b7ed5db"],"logging[log].destination":["local","25bf8e1a"],"logging[log].content":[false,"60a33e6c"],"logging[log].max_content_bytes":[1048576,"50b4b069"],"logging[log].batch_records":[1,"6b86b273"],"logging[log].batch_interval":[60,"39fa9ec1"],"logging[log].lock":[false,"60a33e6c"]}');
CREATE TABLE budgets (
    kind            TEXT NOT NULL,
    name            TEXT NOT NULL,
    model           TEXT NOT NULL,  -- empty for all models
    unit            TEXT NOT NULL,
    period          TEXT NOT NULL,
    max_cost        TEXT NOT NULL,
    soft_limit      TEXT,
    increase        TEXT,
    increase_end_ms BIGINT,
    PRIMARY KEY (kind, name, model, unit)
);
INSERT INTO "budgets" VALUES('team','a1','','gpu_hours','month','100',NULL,NULL,NULL);
CREATE TABLE claimed_roles (
    user_id TEXT NOT NULL REFERENCES users (id),
    claim   TEXT NOT NULL,
    value   TEXT NOT NULL,
    role    TEXT NOT NULL,
    org     TEXT NOT NULL,
    team    TEXT NOT NULL,
    PRIMARY KEY (user_id, claim, value, role, org, team)
);
CREATE TABLE identities (
    issuer     TEXT NOT NULL,
    subject    TEXT NOT NULL,
    source     TEXT NOT NULL,
    user_id    TEXT NOT NULL REFERENCES users (id),
    created_ms BIGINT NOT NULL,
    PRIMARY KEY (issuer, subject, source)
);
CREATE TABLE key_schedules (
    key_id           TEXT NOT NULL PRIMARY KEY REFERENCES api_keys (id),
    target           TEXT NOT NULL UNIQUE,
    every_ms         BIGINT NOT NULL,
    grace_ms         BIGINT NOT NULL,
    delivered_ms     BIGINT,  -- null while the target may lack the current secret
    claimed_until_ms BIGINT NOT NULL DEFAULT 0
);
CREATE TABLE key_secrets (
    sha256     TEXT NOT NULL PRIMARY KEY,
    key_id     TEXT NOT NULL REFERENCES api_keys (id),
    state      TEXT NOT NULL CHECK (state IN ('staged', 'current', 'replaced')),
    expires_ms BIGINT
);
INSERT INTO "key_secrets" VALUES('960ae523f3fc1fcd4d47838e7e9504424e39167bee8e61e49c4a888f320ede74','key_066371bd78032b5ccd82de79','current',NULL);
CREATE TABLE orgs (
    name        TEXT NOT NULL PRIMARY KEY,
    disabled_ms BIGINT
);
INSERT INTO "orgs" VALUES('a',NULL);
INSERT INTO "orgs" VALUES('b',NULL);
CREATE TABLE projects (
    team        TEXT NOT NULL REFERENCES teams (name),
    name        TEXT NOT NULL,
    disabled_ms BIGINT,
    PRIMARY KEY (team, name)
);
CREATE TABLE roles (
    user_id TEXT NOT NULL REFERENCES users (id),
    role    TEXT NOT NULL,
    org     TEXT NOT NULL,
    team    TEXT NOT NULL, by_hand BOOLEAN NOT NULL DEFAULT TRUE, provisioned BOOLEAN NOT NULL DEFAULT FALSE,
    PRIMARY KEY (user_id, role, org, team)
);
CREATE TABLE schema_migrations (version INTEGER PRIMARY KEY);
INSERT INTO "schema_migrations" VALUES(1);
INSERT INTO "schema_migrations" VALUES(2);
INSERT INTO "schema_migrations" VALUES(3);
INSERT INTO "schema_migrations" VALUES(4);
INSERT INTO "schema_migrations" VALUES(5);
INSERT INTO "schema_migrations" VALUES(6);
INSERT INTO "schema_migrations" VALUES(7);
CREATE TABLE schema_needs (version INTEGER PRIMARY KEY, needs INTEGER NOT NULL);
CREATE TABLE scim_members (
    group_id  TEXT NOT NULL REFERENCES scim_resources (id) ON DELETE CASCADE,
    member_id TEXT NOT NULL,
    document  TEXT NOT NULL,
    PRIMARY KEY (group_id, member_id)
);
CREATE TABLE scim_resources (
    id          TEXT NOT NULL PRIMARY KEY,
    kind        TEXT NOT NULL,  -- User or Group
    name_key    TEXT NOT NULL,  -- userName or displayName, as it is compared
    external_id TEXT NOT NULL,
    user_id     TEXT UNIQUE REFERENCES users (id),
    active      BOOLEAN NOT NULL,
    document    TEXT NOT NULL,
    created_ms  BIGINT NOT NULL,
    modified_ms BIGINT NOT NULL,
    version     BIGINT NOT NULL,
    UNIQUE (name_key, kind)
);
CREATE TABLE scope_days (
    day_ms            BIGINT NOT NULL,
    requests          BIGINT NOT NULL,
    prompt_tokens     BIGINT NOT NULL,
    completion_tokens BIGINT NOT NULL,
    cached_tokens     BIGINT NOT NULL,
    estimated         BIGINT NOT NULL,
    unpriced          BIGINT NOT NULL,
    cost_high         BIGINT NOT NULL,
    cost_low          BIGINT NOT NULL,
    kind              TEXT NOT NULL,
    name              TEXT NOT NULL,
    model             TEXT NOT NULL,
    unit              TEXT NOT NULL,
    PRIMARY KEY (kind, name, day_ms, model, unit)
) WITHOUT ROWID ;
INSERT INTO "scope_days" VALUES(1798156800000,2,66,8,0,0,0,0,146000000,'key','key_066371bd78032b5ccd82de79','m','gpu_hours');
INSERT INTO "scope_days" VALUES(1798156800000,2,66,8,0,0,0,0,146000000,'org','a','m','gpu_hours');
INSERT INTO "scope_days" VALUES(1798156800000,2,66,8,0,0,0,0,146000000,'team','a1','m','gpu_hours');
CREATE TABLE sessions (
    sha256          TEXT NOT NULL PRIMARY KEY,
    is_ticket       BOOLEAN NOT NULL,
    actor           TEXT NOT NULL,  -- a user's id, or "master"
    token_id        TEXT NOT NULL DEFAULT '',
    master_proof    TEXT NOT NULL DEFAULT '',
    issuer          TEXT NOT NULL DEFAULT '',
    created_ms      BIGINT NOT NULL,
    expires_ms      BIGINT NOT NULL,
    renewal         TEXT NOT NULL DEFAULT '',  -- a refresh token, sealed with the cookie's value
    recheck_ms      BIGINT NOT NULL DEFAULT 0,
    claims_until_ms BIGINT NOT NULL DEFAULT 0
);
CREATE TABLE share_usage (
    pool     TEXT NOT NULL,
    org      TEXT NOT NULL,
    team     TEXT NOT NULL,
    key_id   TEXT NOT NULL,
    amount   DOUBLE PRECISION NOT NULL,
    as_of_ms BIGINT NOT NULL,
    PRIMARY KEY (pool, org, team, key_id)
) WITHOUT ROWID ;
INSERT INTO "share_usage" VALUES('gpus','a','a1','key_066371bd78032b5ccd82de79',1.45999998912373237479e-04,1798190021547);
CREATE TABLE team_tools (
    team     TEXT NOT NULL PRIMARY KEY REFERENCES teams (name),
    patterns TEXT NOT NULL
);
CREATE TABLE teams (
    name        TEXT NOT NULL PRIMARY KEY,
    org         TEXT NOT NULL REFERENCES orgs (name),
    declared    BOOLEAN NOT NULL DEFAULT FALSE,  -- some configuration has named it
    models      TEXT NOT NULL DEFAULT '[]',
    disabled_ms BIGINT
);
INSERT INTO "teams" VALUES('a1','a',1,'[]',NULL);
INSERT INTO "teams" VALUES('a2','a',1,'[]',NULL);
INSERT INTO "teams" VALUES('b1','b',1,'[]',NULL);
CREATE TABLE tool_digests (
    server  TEXT NOT NULL PRIMARY KEY,
    digests TEXT NOT NULL
);
CREATE TABLE usage_days (
    day_ms            BIGINT NOT NULL,
    requests          BIGINT NOT NULL,
    prompt_tokens     BIGINT NOT NULL,
    completion_tokens BIGINT NOT NULL,
    cached_tokens     BIGINT NOT NULL,
    estimated         BIGINT NOT NULL,
    unpriced          BIGINT NOT NULL,
    cost_high         BIGINT NOT NULL,
    cost_low          BIGINT NOT NULL,
    borrowed          BOOLEAN NOT NULL,
    counts            BOOLEAN NOT NULL,
    org               TEXT NOT NULL,
    team              TEXT NOT NULL,
    project           TEXT NOT NULL,
    key_id            TEXT NOT NULL,
    user_id           TEXT NOT NULL,
    model             TEXT NOT NULL,
    pool              TEXT NOT NULL,
    unit              TEXT NOT NULL,
    tag               TEXT NOT NULL,
    PRIMARY KEY (day_ms, org, team, project, key_id, user_id, model, pool, unit, tag, borrowed, counts)
) WITHOUT ROWID ;
INSERT INTO "usage_days" VALUES(1798156800000,2,66,8,0,0,0,0,146000000,0,1,'a','a1','','key_066371bd78032b5ccd82de79','','m','gpus','gpu_hours','');
CREATE TABLE usage_horizon (
    time_ms BIGINT NOT NULL PRIMARY KEY
);
INSERT INTO "usage_horizon" VALUES(0);
CREATE TABLE usage_records (
    time_ms            BIGINT NOT NULL,
    cost               BIGINT NOT NULL,  -- in 10^-12 of the unit
    share_usage        DOUBLE PRECISION NOT NULL,
    prompt_tokens      INTEGER NOT NULL,
    completion_tokens  INTEGER NOT NULL,
    cached_tokens      INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    latency_ms         INTEGER NOT NULL,
    priority           INTEGER NOT NULL,
    status             SMALLINT NOT NULL,
    borrowed           BOOLEAN NOT NULL,
    stream             BOOLEAN NOT NULL,
    estimated          BOOLEAN NOT NULL,
    id                 TEXT NOT NULL,
    org                TEXT NOT NULL,
    team               TEXT NOT NULL,
    project            TEXT NOT NULL,
    key_id             TEXT NOT NULL,
    model              TEXT NOT NULL,
    pool               TEXT NOT NULL,
    upstream           TEXT NOT NULL,
    route              TEXT NOT NULL,
    unit               TEXT NOT NULL,
    user_id            TEXT NOT NULL,
    tags               TEXT NOT NULL,  -- sorted, with commas between
    PRIMARY KEY (time_ms, id)
) WITHOUT ROWID ;
INSERT INTO "usage_records" VALUES(1798190021534,73000000,7.3e-05,33,4,0,0,2,0,200,0,0,0,'req_01a2ac7a3b975e1580e3bf7416ff','a','a1','','key_066371bd78032b5ccd82de79','m','gpus','u0','chat','gpu_hours','','');
INSERT INTO "usage_records" VALUES(1798190021547,73000000,7.3e-05,33,4,0,0,3,0,200,0,0,0,'req_01a2ac7a3ba75e70b3e5e156f63c','a','a1','','key_066371bd78032b5ccd82de79','m','gpus','u0','chat','gpu_hours','','');
CREATE TABLE used_states (
    sha256     TEXT NOT NULL PRIMARY KEY,
    expires_ms BIGINT NOT NULL
);
CREATE TABLE users (
    id          TEXT NOT NULL PRIMARY KEY,
    name        TEXT NOT NULL UNIQUE,
    created_by  TEXT NOT NULL,
    created_ms  BIGINT NOT NULL,
    disabled_ms BIGINT
, deprovisioned BOOLEAN NOT NULL DEFAULT FALSE);
INSERT INTO "users" VALUES('usr_fc7881e399fb541a22d4284a','ada','master',1798190021515,NULL,0);
CREATE INDEX teams_by_org ON teams (org, name);
CREATE INDEX admin_tokens_by_user ON admin_tokens (user_id, id);
CREATE INDEX api_keys_by_team ON api_keys (team, id);
CREATE INDEX api_keys_by_owner ON api_keys (owner_id, id);
CREATE INDEX key_secrets_by_key ON key_secrets (key_id);
CREATE INDEX scope_days_by_day ON scope_days (kind, day_ms);
CREATE INDEX alerts_by_time ON alerts (raised_ms);
CREATE INDEX alert_deliveries_by_due ON alert_deliveries (channel, due_ms);
CREATE INDEX audit_entries_by_kind ON audit_entries (kind, seq);
CREATE INDEX audit_entries_by_org ON audit_entries (org, seq);
CREATE TRIGGER audit_entries_stay BEFORE UPDATE ON audit_entries
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE TRIGGER audit_entries_once BEFORE INSERT ON audit_entries
WHEN EXISTS (SELECT 1 FROM audit_entries WHERE seq = NEW.seq)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE TRIGGER audit_entries_kept BEFORE DELETE ON audit_entries
WHEN NOT EXISTS (SELECT 1 FROM audit_state WHERE OLD.seq <= pruned_through)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE TRIGGER audit_checkpoints_stay BEFORE UPDATE ON audit_checkpoints
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE TRIGGER audit_checkpoints_once BEFORE INSERT ON audit_checkpoints
WHEN EXISTS (SELECT 1 FROM audit_checkpoints WHERE seq = NEW.seq)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE TRIGGER audit_checkpoints_kept BEFORE DELETE ON audit_checkpoints
WHEN NOT EXISTS (SELECT 1 FROM audit_state WHERE OLD.seq <= pruned_through)
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
CREATE INDEX sessions_by_actor ON sessions (actor, is_ticket, created_ms);
CREATE INDEX sessions_by_expiry ON sessions (expires_ms);
CREATE INDEX used_states_by_expiry ON used_states (expires_ms);
CREATE INDEX identities_by_user ON identities (user_id);
CREATE INDEX users_by_lower_name ON users (LOWER(name));
CREATE INDEX scim_resources_by_kind ON scim_resources (kind, id);
CREATE INDEX scim_resources_by_external_id ON scim_resources (external_id, kind);
CREATE INDEX scim_members_by_member ON scim_members (member_id, group_id);
COMMIT;
