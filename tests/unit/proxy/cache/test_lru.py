from hypothesis import given
from hypothesis import strategies as st

from fairgate.infra.config.schema.services import Cache
from fairgate.proxy.cache.store import CachedAnswer, Counts, Lru


def entry(size=1, at=0.0):
    return CachedAnswer(b"x" * size, at, "vllm", False)


def test_the_least_recently_used_goes_first():
    lru = Lru(Cache(max_entries=2), counts := Counts())
    lru.put(b"a", entry(), 0)
    lru.put(b"b", entry(), 0)
    lru.get(b"a", 0)
    lru.put(b"c", entry(), 0)
    assert [key for key in (b"a", b"b", b"c") if lru.get(key, 0)] == [b"a", b"c"]
    assert counts.evictions == 1


def test_an_expired_answer_goes_before_a_live_one_however_lately_it_was_used():
    lru = Lru(Cache(max_entries=2, ttl=10), counts := Counts())
    lru.put(b"old", entry(at=0), 0)
    lru.put(b"live", entry(at=5), 5)
    assert lru.get(b"old", 9.9)
    lru.put(b"new", entry(at=10), 10)
    assert lru.get(b"live", 10)
    assert (counts.expired, counts.evictions) == (1, 0)
    assert lru.get(b"live", 15) is None


@given(st.lists(st.tuples(st.binary(max_size=1), st.integers(1, 70), st.integers(0, 4))))
def test_it_stays_within_its_bounds_and_gives_only_the_latest_fresh_answer(steps):
    lru = Lru(Cache(max_entries=4, max_bytes=100, max_entry_bytes=60, ttl=10), Counts())
    now, latest = 0, {}
    for key, size, pause in steps:
        now += pause
        latest[key] = entry(size, now)
        assert lru.put(key, latest[key], now) == (size <= 60) == bool(lru.get(key, now))
        held = {key: found for key in latest if (found := lru.get(key, now))}
        assert all(found is latest[key] and now - found.made_at < 10 for key, found in held.items())
        assert len(held) == len(lru) <= 4
        assert sum(len(found.body) for found in held.values()) == lru.size <= 100
