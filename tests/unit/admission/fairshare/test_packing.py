"""Equal claims get equal work, however many sequences a tenant packs into one request."""

from collections import Counter, deque

import pytest

from tests.support.pool import Pool

SLOTS, BACKLOG = 16, 40
CLAIMS = {
    "organisations without a share": ({"idle": "1"}, ("x", "t", "k"), ("y", "t", "k")),
    "organisations with a slot each": (
        {"x": "0.0625", "y": "0.0625", "idle": "0.875"},
        ("x", "t", "k"),
        ("y", "t", "k"),
    ),
    "teams": ({"idle": "1"}, ("x", "s", "k"), ("x", "t", "l")),
    "keys": ({"idle": "1"}, ("x", "t", "k"), ("x", "t", "l")),
}


def work_done(shares, weights):
    """Each tenant keeps a backlog. The engine runs 16 sequences a second, in order of arrival."""
    pool = Pool(SLOTS, shares, max_wait=10**6)
    tenants, left, engine, done, seen = {}, {}, deque(), Counter(), 0
    for _ in range(400):
        for who, weight in weights.items():
            while sum(tenants[each] == who for each in pool.asks) < BACKLOG:
                tenants[pool.ask(*who, weight=weight)] = who
        for request in pool.started[seen:]:
            left[request] = pool.asks[request].weight
            engine += [request] * left[request]
        seen = len(pool.started)
        pool.sleep(1)
        for request in [engine.popleft() for _ in range(min(SLOTS, len(engine)))]:
            done[tenants[request]] += 1
            left[request] -= 1
            if not left[request]:
                pool.leave(request, used=pool.asks[request].weight)
    return done


@pytest.mark.parametrize("weight", [2, 8, 16])
@pytest.mark.parametrize("claims", CLAIMS)
def test_packing_wins_nothing_and_loses_nothing(claims, weight):
    shares, packer, plain = CLAIMS[claims]
    done = work_done(shares, {packer: weight, plain: 1})
    assert done[packer] / done.total() == pytest.approx(0.5, abs=0.03)
    assert done.total() >= 0.95 * 400 * SLOTS


def test_an_organisation_that_only_packs_still_gets_its_reservation_whatever_its_past():
    shares = {"x": "0.25", "y": "0.25", "idle": "0.5"}
    pool = Pool(SLOTS, shares)
    pool.used(10**6, "x")
    pool.many(30, "y")
    first, second = pool.many(2, "x", weight=8)
    pool.sleep(1)
    pool.leave(first)
    assert second not in pool.running
    pool.sleep(1)  # its 4 reserved slots have stood idle as long as it had borrowed 4
    assert second in pool.running
