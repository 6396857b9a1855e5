"""Replicas' admission in one process, on a real Valkey."""

import asyncio
import random
from contextlib import suppress
from decimal import Decimal
from itertools import count
from time import monotonic, time

import pytest
from msgspec.structs import replace

from fairgate.admission.fairshare.messages import Ask
from fairgate.admission.leases import Claim
from fairgate.admission.rates import RateLimiter, Rates
from fairgate.admission.replicas.admission import SharedAdmission
from fairgate.admission.replicas.link import Link
from fairgate.admission.replicas.peers import Peers
from fairgate.admission.replicas.place import PlaceFile
from fairgate.infra.config import schema
from fairgate.infra.valkey import Valkey, ValkeyError
from fairgate.records.budgets.definitions import Budget
from fairgate.records.budgets.keeper import BudgetKeeper
from fairgate.wire.errors import ApiError
from tests.support.valkey import valkey  # noqa: F401

E, F = "http://e", "http://f"
_ids = count()


def config(capacity=6, engines=(E,)):
    upstreams = tuple(schema.Upstream(name=url[-1], base_url=url) for url in engines)
    return schema.Config(
        master_key_file=schema.SecretRef("env", "UNUSED"),
        org=(schema.Org(name="a", share=Decimal("0.5")), schema.Org(name="b")),
        pool=(schema.Pool(name="p", capacity=capacity),),
        model=(schema.Model(name="m", pool="p", upstream=upstreams),),
    )


class Replica:
    def __init__(self, settings):
        self.link = Link(Valkey(settings))
        self.budgets = BudgetKeeper(None, None, config, None)
        self.admission = SharedAdmission(self.link, self.budgets)
        self.admission.configure(config(), set(), set())
        self.peers = Peers(self.link)
        self.reporting = asyncio.create_task(self.admission.run())

    async def close(self):
        self.reporting.cancel()
        self.admission.close()
        await self.link.close()

    def budget(self, amount):
        budget = Budget(kind="key", name="k", unit="usd", max_cost=Decimal(amount))
        self.budgets.book.define([budget], time())

    async def view(self):
        (meter,) = self.budgets.book.meters.values()
        await self.budgets.read_shared([meter])
        return meter.view(time())

    async def enter(self, rates=None, tokens=0, hold=0):
        return await self.admission.enter(
            Claim("k", rates, tokens, (("key", "k"),), "m", "usd", 0, hold, 60)
        )

    async def start(self, org="a", pool="p", **claim):
        permit = await self.enter(**claim)
        try:
            ask = Ask(str(next(_ids)), org, "t", "k", (), model="m")
            return permit, await permit.acquire(pool, ask)
        except BaseException:
            permit.settle(0, 0)
            raise

    @property
    def pool(self):
        return self.admission.pools()[0]


@pytest.fixture
def server(valkey):  # noqa: F811
    yield valkey
    valkey.start()
    valkey.resume()


@pytest.fixture
async def three(server, request):
    settings = server.settings(timeout=getattr(request, "param", 5))
    replicas = [Replica(settings) for _ in range(3)]
    for replica in replicas:
        await replica.link.start()
    await all_are(replicas, "shared")
    yield replicas
    for replica in replicas:
        await replica.close()


async def until(condition):
    deadline = monotonic() + 30
    while not condition():
        assert monotonic() < deadline
        await asyncio.sleep(0.005)


async def all_are(replicas, state):
    await until(lambda: all((r.link.state, r.link.part[1]) == (state, 3) for r in replicas))


async def outcome(attempt):
    try:
        return await attempt
    except ApiError as error:
        return error


@pytest.mark.parametrize("seed", range(4))
async def test_limits_answer_as_in_one_process(three, seed):
    rng, alone, permits = random.Random(seed), RateLimiter(), []
    # Slow enough that nothing whole is refilled while this runs.
    rates = Rates(rng.choice([0, 1]), 12, rng.choice([0, 3]) if seed else 3, 3)
    for _ in range(30):
        if permits and rng.random() < 0.4:
            permit, estimate = permits.pop()
            permit.settle(0, 0)
            alone.settle("k", -estimate, monotonic())
            await asyncio.gather(*(r.link.call("budgets", [], ["look"]) for r in three))
            continue
        tokens = rng.randint(0, 2)
        got = await outcome(rng.choice(three).enter(rates, tokens))
        try:
            code, headers = None, alone.take("k", rates, tokens, monotonic()).headers()
            permits.append((got, tokens))
        except ApiError as error:
            code, headers = error.code, error.headers
        assert getattr(got, "code", None) == code
        assert got.headers.keys() == headers.keys()
        assert all(got.headers[name] == headers[name] for name in headers if "limit-l" in name)
        name = "x-ratelimit-remaining-requests"
        assert got.headers.get(name) == headers.get(name)


async def test_amounts_are_exact_to_the_last_digit(three):
    rng, total = random.Random(1), 0
    for replica in three:
        replica.budget(10**15)
    for cost in [10**15 - 1, 1, 2**53 + 1, *(rng.randrange(10**24) for _ in range(40))]:
        permit, _ = await rng.choice(three).start(pool=None, hold=rng.randrange(10**20))
        permit.settle(0, cost)
        total += cost
    (await three[0].start(pool=None))[0].settle(0, 10**27 - total - 1)
    await asyncio.gather(*(replica.view() for replica in three))
    view = await three[1].view()
    assert (view.remaining, view.held) == (Decimal("1e-12"), 0)
    (await three[1].start(pool=None))[0].settle(0, 1)
    await three[1].view()
    assert (await outcome(three[2].start(pool=None))).code == "insufficient_quota"


async def test_a_request_that_queues_holds_no_budget_and_one_that_is_blocked_no_slot(three):
    for replica in three:
        replica.budget(7)
    running = [await three[0].start("b", hold=10**12) for _ in range(6)]
    waiter = asyncio.create_task(three[1].start("b", hold=10**12))
    await until(lambda: three[1].pool.queued == 1)
    assert (await three[1].view()).held == 6
    owner, _ = await three[2].start("a", hold=10**12)
    for _, lease in running[:2]:
        lease.release(0)
    await until(
        lambda: (
            three[1].admission.lines.length
            and (three[1].pool.inflight, three[1].pool.queued) == (5, 0)
        )
    )
    assert not waiter.done()
    owner.settle(0, 0)
    await waiter


async def test_cancelling_at_any_moment_leaves_nothing_held(three):
    rng, rates = random.Random(0), Rates(max_inflight=5)
    for replica in three:
        replica.budget(100)

    async def request(replica):
        with suppress(ApiError):
            permit, lease = await replica.start("b", rates=rates, hold=10**12)
            permit.settle(0, 0)
            lease.release(0)

    for _ in range(300):
        task = asyncio.create_task(request(rng.choice(three)))
        for _ in range(rng.randrange(40)):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
    for _ in range(2):
        views = [await replica.view() for replica in three]
    assert [view.held for view in views] == [0, 0, 0]
    await until(lambda: (three[0].pool.inflight, three[0].pool.queued) == (0, 0))
    for _ in range(5):
        await three[1].enter(rates)


async def test_a_clean_stop_hands_over_grants_waiters_and_usage(three):
    holder, one, other = three
    (await holder.start())[1].release(50)
    running = [await one.start("b") for _ in range(6)]
    waiters = []
    for replica in (other, one):
        waiters.append(asyncio.create_task(replica.start("b")))
        await until(lambda: holder.pool.queued == len(waiters))
    await holder.close()
    await until(
        lambda: one.admission.shared["p"].holder and one.admission.shared["p"].holder.scheduler
    )
    assert (one.pool.inflight, one.pool.queued) == (6, 2)
    assert one.pool.orgs[0].usage == pytest.approx(50, rel=1e-3)
    running[0][1].release(0)
    await waiters[0]
    assert not waiters[1].done()
    waiters[1].cancel()
    assert [replica.peers.leads() for replica in (one, other)] == [True, False]


async def test_health_cooling_and_a_rolling_reload(three):
    async def engines(replica):
        leases = [(await replica.start("b"))[1] for _ in range(2)]
        for lease in leases:
            lease.release(0)
        return {lease.grant.engine for lease in leases}

    three[2].admission.configure(config(8, (E, F)), set(), set())
    await until(lambda: three[1].pool.capacity == 8)
    assert (await engines(three[1]), await engines(three[2])) == ({E}, {E, F})
    for replica in three:
        replica.admission.configure(config(8, (E, F)), set(), set())
    three[1].admission.set_health(E, False)
    assert (await engines(three[1]), three[0].pool.capacity) == ({F}, 8)
    three[2].admission.set_health(E, False)
    await until(lambda: all(replica.pool.capacity == 4 for replica in three))
    for replica in three:
        replica.admission.set_health(E, True)
    await until(lambda: three[2].pool.capacity == 8)
    three[1].admission.cool(F, 60)
    _, lease = await three[1].start()
    assert await engines(three[2]) == {E} == {lease.grant.engine}
    await lease.move([E])
    assert lease.grant.engine == F


@pytest.mark.parametrize("three", [1], indirect=True)
@pytest.mark.parametrize(("fail", "mend"), [("stop", "start"), ("pause", "resume")])
async def test_alone_each_keeps_to_its_part_and_then_all_is_counted(three, server, fail, mend):
    rates, heard = Rates(rpm=1, burst=9), []
    three[0].peers.on_change("keys", lambda: heard.append(1))
    for replica in three:
        replica.budget(9)
    (await three[0].start(pool=None))[0].settle(0, 3 * 10**12)
    await until(lambda: all(m.spent for r in three for m in r.budgets.book.meters.values()))
    getattr(server, fail)()
    running = [await three[1].start(hold=10**6)]  # before anyone has noticed
    await all_are(three, "alone")
    running += [await three[n].start(hold=10**6) for n in (0, 0, 1, 2, 2)]
    assert [lease.grant.borrowed for _, lease in running].count(False) == 3
    waiter = asyncio.create_task(three[1].start("b"))
    for replica in three:
        tries = [await outcome(replica.enter(rates)) for _ in range(5)]
        assert sum(not isinstance(each, ApiError) for each in tries) == 3
    for _ in range(2):
        (await three[0].start(pool=None))[0].settle(0, 10**12)
    assert "its part" in (await outcome(three[0].start(pool=None))).message

    await asyncio.to_thread(getattr(server, mend))
    await all_are(three, "shared")
    await until(lambda: all((r.pool.inflight, r.pool.queued) == (6, 1) for r in three))
    view = await three[2].view()
    assert (view.spent, view.held, bool(heard)) == (5, Decimal("0.000006"), True)
    assert (await outcome(three[1].enter(rates))).code == "rate_limit_exceeded"
    for permit, lease in running:
        permit.settle(0, 0)
        lease.release(0)
    (await waiter)[1].release(0)
    await until(lambda: all(replica.pool.inflight == 0 for replica in three))
    assert (await three[2].view()).held == 0


async def test_a_valkey_that_is_emptied_is_told_everything_again(three, server):
    rates = Rates(max_inflight=3)
    for replica in three:
        await replica.start(rates=rates)
    client = Valkey(server.settings())
    await client.call("FLUSHALL")
    await client.close()
    await until(lambda: all(replica.link.gaps for replica in three))
    await all_are(three, "shared")
    assert (await three[2].start())[1].grant.borrowed
    assert (await outcome(three[0].enter(rates))).code == "rate_limit_exceeded"


@pytest.mark.parametrize("three", [0.5], indirect=True)
async def test_requests_are_served_while_valkey_is_full(three, server):
    client = Valkey(server.settings())
    await client.call("CONFIG", "SET", "maxmemory", 1)
    try:
        async with asyncio.timeout(30):
            for replica in three:
                await replica.start(rates=Rates(rpm=9, burst=9))
    finally:
        await client.call("CONFIG", "SET", "maxmemory", 0)
        await client.close()
    await all_are(three, "shared")
    await until(lambda: three[1].pool.inflight == 3)


async def test_only_a_successor_with_the_right_settings_starts_without_valkey(
    three, server, tmp_path, monkeypatch
):
    monkeypatch.setattr("fairgate.admission.replicas.link.JOIN_SECONDS", 0.4)
    settings = replace(three[0].link.valkey.settings, timeout=0.2)
    places = [replica.link.place for replica in three]
    as_before = [("alone", replica.link.part, replica.peers.leads()) for replica in three]

    async def start(last, **changes):
        link = Link(Valkey(replace(settings, **changes)))
        try:
            await link.start(last)
            return link.state, link.part, Peers(link).leads()
        except ValkeyError as error:
            return str(error)
        finally:
            await link.close()

    (tmp_path / "url").write_text(server.url.replace(server.password, "mistyped"))
    mistyped = schema.SecretRef("file", str(tmp_path / "url"))
    assert (await start(places[0], url_file=mistyped)).endswith("the user or the password")
    server.stop()
    newcomer, stranger, *successors = await asyncio.gather(
        start(None), start(places[0], prefix="other"), *map(start, places)
    )
    assert "connection refused. Only a replica that has joined before" in newcomer == stranger
    assert successors == as_before


async def test_a_place_goes_to_one_successor_and_grows_only_after_a_while(three, tmp_path):
    def left_behind():
        file = PlaceFile(tmp_path)
        file.close()
        return file.place

    whole, file = three[1].link.place, PlaceFile(tmp_path)
    file.keep(whole, 1)
    assert left_behind() is None
    await three[0].close()
    await until(lambda: three[1].link.part[1] == 2)
    fewer = three[1].link.place
    for seconds, kept in [(59, whole), (60, fewer)]:
        file.keep(fewer, 100)
        file.keep(fewer, 100 + seconds)
        file.close()
        assert left_behind() == kept
        file = PlaceFile(tmp_path)
    file.close()
    (tmp_path / "0.json").write_bytes(b'{"valkey": "\xff')
    assert left_behind() is None
