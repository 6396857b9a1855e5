"""The response cache in a running gateway."""

from time import time

from fairgate.cache.keys import Keys
from fairgate.cache.lru import Counts
from fairgate.cache.remote import Remote
from fairgate.cache.store import Store
from fairgate.inference.caching import Caching
from fairgate.server.core import Core
from fairgate.telemetry.metrics import always
from fairgate.valkey import Valkey

SWEEP_SECONDS = 10.0

_COUNTERS = {
    "hits": ("cache_hits_total", "Requests answered from the response cache."),
    "misses": ("cache_misses_total", "Requests that looked there in vain."),
    "evictions": ("cache_evictions_total", "Answers dropped to make room."),
    "expired": ("cache_expired_total", "Answers dropped for their age."),
    "remote_hits": ("cache_remote_hits_total", "Hits that came from Valkey."),
    "remote_errors": ("cache_remote_errors_total", "Calls to Valkey that failed or were late."),
    "coalesced": ("coalesced_total", "Requests that shared another's upstream call."),
    "flights": ("upstream_flights_total", "Upstream calls that others could share."),
}


async def add_cache(core: Core) -> None:
    live, pipeline, counts = core.live, core.pipeline, Counts()
    remote = Remote(Valkey(live.config.valkey), counts) if live.config.valkey else None
    if remote is not None:
        core.stack.push_async_callback(remote.close)

    def follow_configuration() -> None:
        old, settings = pipeline.cache, live.config.cache
        if settings is None:
            pipeline.cache = None
            return
        keys = Keys(live.config, live.secrets.master_key)
        if old is not None and old.store.settings == settings:
            old.keys = keys  # answers of a model or a guardrail that has changed are never found
        else:
            pipeline.cache = Caching(Store(settings, counts, remote), keys)

    async def sweep() -> None:
        if pipeline.cache:
            pipeline.cache.store.local.sweep(time())

    follow_configuration()
    live.on_change.append(follow_configuration)
    core.tasks.repeat("sweeping the cache", lambda: SWEEP_SECONDS, sweep)
    _sample(core, counts)


def _sample(core: Core, counts: Counts) -> None:
    def counter(field: str) -> None:
        core.metrics.sampled(*_COUNTERS[field], "", lambda: [((), getattr(counts, field))])

    def held() -> tuple[int, int]:
        cache = core.pipeline.cache
        return (len(cache.store.local), cache.store.local.size) if cache else (0, 0)

    for field in _COUNTERS:
        counter(field)
    sampled = core.metrics.sampled
    sampled("cache_entries", "Answers held in memory.", "", lambda: [((), held()[0])], always)
    sampled("cache_bytes", "The size of those answers.", "", lambda: [((), held()[1])], always)
