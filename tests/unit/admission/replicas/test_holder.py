"""The pure parts, under seeded random histories."""

import random
from collections import Counter
from decimal import Decimal

import msgspec
import pytest
from msgspec.structs import replace

from fairgate.admission.fairshare.accounts import apportion, deal, deal_reservations
from fairgate.admission.fairshare.messages import (
    AdoptedRequest,
    Ask,
    Grant,
    PoolPolicy,
    Reclaim,
    Refusal,
)
from fairgate.admission.fairshare.scheduler import Scheduler
from fairgate.admission.replicas.holder import Holder, UsageCopy, merge_views, route_name
from fairgate.admission.replicas.messages import (
    Answering,
    Arrive,
    Event,
    Leave,
    Move,
    Queued,
    Sync,
    View,
    replica_of,
)

SHARES = {"a": Decimal("0.5"), "b": Decimal("0.25"), "c": Decimal(0)}
POLICY = PoolPolicy(name="p", capacity=8, shares=SHARES, engines={"e": None, "f": None})
REPLICAS = ["x", "y", "z"]


def view(policy=POLICY, down=(), since=0.0):
    return View(policy, {"m": tuple(policy.engines)}, frozenset(down), since)


def ask(replica, number, org, key="k"):
    return Ask(f"{replica}.{number}", org, "t", key, (), model=route_name(replica, "m"))


class Cluster:
    """Replicas' books, and letters that are late, or lost when the holder changes."""

    def __init__(self, policy):
        self.now, self.view = 0.0, view(policy)
        self.books = {replica: {} for replica in REPLICAS}  # request: [ask, since, grant]
        self.elect()

    def elect(self):
        self.holder = Holder(set(self.books), {})
        self.up, self.down = ({replica: [] for replica in self.books} for _ in range(2))
        for replica in self.books:
            self.sync(replica)

    def sync(self, replica):
        requests = [
            AdoptedRequest(a, self.now - since, g) for a, since, g in self.books[replica].values()
        ]
        self.up[replica], self.down[replica] = [Sync(self.view, requests, [])], None

    def post(self, answers):
        for answer in answers:
            if (inbox := self.down[replica_of(answer.id)]) is not None:
                inbox.append(answer)

    def to_holder(self, replica):
        if self.up[replica]:
            event = msgspec.json.decode(msgspec.json.encode(self.up[replica].pop(0)), type=Event)
            if isinstance(event, Sync):
                self.down[replica] = []
            self.post(self.holder.receive(replica, event, self.now))

    def to_replica(self, replica):
        if self.down[replica]:
            answer, book = self.down[replica].pop(0), self.books[replica]
            if answer.id in book and isinstance(answer, Grant):
                book[answer.id][2] = answer
            elif answer.id in book and isinstance(answer, Reclaim | Refusal):
                self.leave(replica, answer.id)

    def leave(self, replica, request):
        del self.books[replica][request]
        self.up[replica].append(Leave(request, 1.0))

    def settle(self):
        while any(self.up.values()) or any(self.down.values()):
            for replica in self.books:
                self.to_holder(replica)
                self.to_replica(replica)

    def running(self):
        return [(a, g) for book in self.books.values() for a, _, g in book.values() if g]


@pytest.mark.parametrize("seed", range(25))
def test_no_history_grants_a_reservation_twice_or_leaks_a_slot(seed):
    rng = random.Random(seed)
    cluster = Cluster(replace(POLICY, cancel_after=rng.choice([None, 0.5])))
    reserved, most_owners = apportion(POLICY.capacity, SHARES), 0
    for number in range(1200):
        cluster.now += rng.random() / 50
        replica, dice = rng.choice(list(cluster.books)), rng.random()
        book = cluster.books[replica]
        if dice < (0.17 if number % 500 < 200 else 0.02):  # a rush, then a lull
            new = ask(replica, number, rng.choice("aaaabc"))
            book[new.id] = [new, cluster.now, None]
            cluster.up[replica].append(Arrive(new))
        elif dice < 0.22 and book:
            cluster.leave(replica, rng.choice(list(book)))
        elif dice < 0.25 and (running := [each for each in book if book[each][2]]):
            request = rng.choice(running)
            cluster.up[replica].append(rng.choice([Answering(request), Move(request, ("e",))]))
        elif dice < 0.255:
            cluster.elect()
        elif dice < 0.265:
            cluster.sync(replica)
        elif dice < 0.266 and len(cluster.books) > 1:
            del cluster.books[replica], cluster.up[replica], cluster.down[replica]
            cluster.post(cluster.holder.set_replicas(set(cluster.books), cluster.now))
        elif dice < 0.3:
            cluster.post(cluster.holder.tick(cluster.now))
        else:
            rng.choice([cluster.to_holder, cluster.to_replica])(replica)
        owners = Counter(a.org for a, grant in cluster.running() if not grant.borrowed)
        assert all(owners[org] <= reserved[org] for org in SHARES)
        most_owners = max(most_owners, owners["a"])
    assert most_owners == reserved["a"]
    cluster.settle()
    state = cluster.holder.report(cluster.now).state
    assert state.inflight == len(cluster.running())
    assert state.inflight + state.queued == sum(map(len, cluster.books.values()))


@pytest.mark.parametrize("seed", range(20))
def test_three_replicas_get_the_decisions_of_one_process(seed):
    rng, alone, holder = random.Random(seed), Scheduler(POLICY), Holder(set(REPLICAS), {})
    for replica in REPLICAS:
        holder.receive(replica, Sync(view(), [], []), 0)
    asks = {}
    for number in range(400):
        now = number / 10
        if rng.random() < 0.55 or not asks:
            new = ask(rng.choice(REPLICAS), number, rng.choice("abc"), rng.choice("kl"))
            asks[new.id] = replace(new, engines=("e", "f"))
            expected, event, request = alone.arrive(asks[new.id], now), Arrive(new), new.id
        else:
            request, used = rng.choice(list(asks)), rng.random()
            expected, event = alone.leave(asks.pop(request), used, now), Leave(request, used)
        answers = holder.receive(replica_of(request), event, now)
        assert [each for each in answers if not isinstance(each, Queued)] == expected
    assert holder.report(now).state == alone.state(now)


def test_a_successor_waits_for_all_and_keeps_the_queue_in_order():
    holder, policy = Holder({"x", "y", "z"}, {}), replace(POLICY, capacity=1)
    running = AdoptedRequest(ask("x", 0, "c"), 9, Grant("x.0", "gone", 10, 0))
    late, early = AdoptedRequest(ask("x", 1, "c"), 1), AdoptedRequest(ask("y", 2, "c"), 5)
    assert holder.receive("x", Sync(view(policy), [running, late], []), 10) == []
    assert holder.receive("y", Sync(view(policy), [early], [("c", "t", "k", 7.0)]), 10) == []
    assert holder.set_replicas({"x", "y"}, 10) == [Grant("y.2", "e", 20, 5), Queued("x.1")]
    assert [org.usage for org in holder.report(10).state.orgs] == [0, 0, 7]


@pytest.mark.parametrize("seed", range(50))
def test_the_parts_of_a_pool_add_up_to_it(seed):
    rng = random.Random(seed)
    capacity, hands = rng.randint(1, 300), rng.randint(1, 9)
    reserved = apportion(capacity, {org: Decimal(rng.randint(0, 25)) / 100 for org in "abcd"})
    parts = [deal_reservations(reserved, (hand, hands)) for hand in range(hands)]
    assert sum(deal(capacity, (hand, hands)) for hand in range(hands)) == capacity
    for org, slots in reserved.items():
        mine = [part[org] for part in parts]
        assert (sum(mine), max(mine) - min(mine) <= 1) == (slots, True)
    assert all(sum(parts[n].values()) <= deal(capacity, (n, hands)) for n in range(hands))


def test_differing_views_take_the_newest_settings_and_keep_each_to_its_own_engines():
    new = replace(POLICY, capacity=20, engines={"f": None, "g": None})
    views = {"x": view(new, since=2), "y": view(down="ef"), "z": view(down="e")}
    policy, routes, down = merge_views(views, (0, 1))
    assert (policy.capacity, set(policy.engines), down) == (20, {"e", "f", "g"}, {"e"})
    assert routes == {"x m": ("f", "g"), "y m": ("e",), "z m": ("e", "f")}


def test_copies_of_usage_merge_any_number_of_times():
    one, other = UsageCopy(10), UsageCopy(10)
    one.add(("o", "t", "k"), 8, 0)
    other.add(("o", "t", "k"), 2, 0)
    assert other.merge(one.rows(10), 10) == [("o", "t", "k", 3)]
    assert other.merge(one.rows(20), 20) == one.merge(other.rows(20), 20) == []
