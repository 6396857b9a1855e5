"""The outbox and the courier, on both stores."""

import asyncio
from contextlib import asynccontextmanager, suppress
from decimal import Decimal
from time import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fairgate.infra.config import schema
from fairgate.infra.store import StoreError, open_database
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.records.alerts import failure, sender
from fairgate.records.alerts.outbox import REMEMBER_SECONDS, Alert, Outbox
from fairgate.records.alerts.sender import AlertSender
from tests.support.receivers import HttpReceiver, MailRelay, answer, endless
from tests.support.waiting import eventually

SPENT = Decimal("1234567.000000000001")
ALERT = Alert("budget team é", "budget_soft_limit", "Nearly spent", {"spent": SPENT})
in_memory = pytest.mark.parametrize("store_settings", ["memory"], indirect=True)


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(failure, "FIRST_DELAY", 0.01)
    monkeypatch.setattr(failure, "MAX_DELAY", 0.05)
    monkeypatch.setattr(sender, "STORE_RETRY_SECONDS", 0.01)


class Post:
    """A courier with its settings and metrics."""

    def __init__(self, db, hook=None, relay=None):
        smtp = relay and schema.Smtp(
            server=schema.Address("127.0.0.1", relay.port),
            from_="gate@example.org",
            to=("a@example.org", "b@example.org"),
        )
        self.settings = schema.Alerts(webhook_url=hook and hook.url, smtp=smtp)
        self.metrics = Metrics()
        self.sender = AlertSender(db, lambda: self.settings, self.metrics)

    @asynccontextmanager
    async def running(self):
        task = asyncio.create_task(self.sender.run())
        try:
            yield self
        finally:
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    def counts(self, channel):
        families = text_string_to_metric_families(self.metrics.render().decode())
        found = {
            sample.name: sample.value
            for family in families
            for sample in family.samples
            if sample.labels == {"channel": channel}
        }
        names = ["alerts_sent", "alert_retries", "alert_failures"]
        return tuple(found[f"fairgate_{name}_total"] for name in names)

    async def outcome(self, channel):
        """How many were sent, retried and given up, once a delivery has ended."""
        await eventually(lambda: self.counts(channel)[0] or self.counts(channel)[2])
        return self.counts(channel)


async def pending(db):
    return (await db.fetch("SELECT COUNT(*) FROM alert_deliveries"))[0][0]


async def test_two_processes_raise_and_send_each_alert_once(db, store_settings, tmp_path):
    other_db = await open_database(store_settings, tmp_path / "state")
    alerts = [Alert(f"key {n}", "test", "subject", {}) for n in range(6)]
    with HttpReceiver() as hook:
        async with Post(db, hook).running() as one, Post(other_db, hook).running() as two:
            calls = (post.sender.raise_alert(each) for each in alerts for post in (one, two))
            assert sum(await asyncio.gather(*calls)) == len(alerts)
            await eventually(lambda: one.counts("webhook")[0] + two.counts("webhook")[0] >= 6)
    await other_db.close()
    assert sorted(each.json()["key"] for each in hook.requests) == [each.key for each in alerts]
    assert await pending(db) == 0


async def test_a_restart_resumes_only_the_channel_that_failed(db):
    with HttpReceiver(answer(503)) as hook, MailRelay() as relay:
        async with Post(db, hook, relay).running() as before:
            assert await before.sender.raise_alert(ALERT)
            assert await before.outcome("smtp") == (1, 0, 0)
            await eventually(lambda: before.counts("webhook")[1] >= 2)
        hook.answers = [answer(200)]
        async with Post(db, hook, relay).running() as after:
            assert not await after.sender.raise_alert(ALERT)
            assert await after.outcome("webhook") == (1, 0, 0)
    assert (len(relay.letters), await pending(db)) == (1, 0)
    assert len({(each.headers["Idempotency-Key"], each.body) for each in hook.requests}) == 1
    assert hook.requests[-1].json(parse_float=Decimal)["details"] == {"spent": SPENT}


async def test_a_lease_expires_and_its_old_holder_cannot_shorten_the_next(db):
    outbox = Outbox(db)
    await outbox.add(ALERT, ["webhook"], now=1000)
    first = await outbox.claim("webhook", now=1000, lease=90)
    assert await outbox.claim("webhook", now=1089, lease=90) is None
    second = await outbox.claim("webhook", now=1090, lease=90)
    assert (first.attempt, second.attempt, second.id) == (1, 2, first.id)
    await outbox.postpone(first, due=1091)
    assert await outbox.next_due("webhook") == 1180


async def test_keys_are_forgotten_only_after_their_time(db):
    outbox = Outbox(db)
    await outbox.add(ALERT, ["smtp"], now=0)
    await outbox.add(Alert("later", "test", "", {}), [], now=REMEMBER_SECONDS)
    assert not await outbox.add(ALERT, [], now=REMEMBER_SECONDS)
    await outbox.add(Alert("latest", "test", "", {}), [], now=REMEMBER_SECONDS + 1)
    assert await outbox.add(ALERT, [], now=REMEMBER_SECONDS + 1)
    assert await pending(db) == 0


@in_memory
async def test_a_failing_store_causes_no_second_delivery(db, monkeypatch):
    def failing_once(method):
        errors = [StoreError("away")]

        async def call(*args):
            if errors:
                raise errors.pop()
            return await method(*args)

        return call

    for name in ("add", "next_due", "claim", "finish"):
        monkeypatch.setattr(Outbox, name, failing_once(getattr(Outbox, name)))
    with HttpReceiver() as hook:
        async with Post(db, hook).running() as post:
            with pytest.raises(StoreError):
                await post.sender.raise_alert(ALERT)
            assert await post.sender.raise_alert(ALERT)
            assert await post.outcome("webhook") == (1, 0, 0)
    assert (len(hook.requests), await pending(db)) == (1, 0)


@in_memory
async def test_a_delivery_that_cannot_succeed_is_given_up(db, caplog):
    await Outbox(db).add(ALERT, ["webhook", "smtp"], now=time() - failure.GIVE_UP_SECONDS)
    with HttpReceiver(answer(500)) as hook, MailRelay({"DATA": ["554 no"]}) as relay:
        async with Post(db, hook, relay).running() as post:
            assert await post.outcome("webhook") == (0, failure.MIN_ATTEMPTS - 1, 1)
            assert await post.outcome("smtp") == (0, 0, 1)
    assert (await pending(db), caplog.text.count("giving up")) == (0, 2)


@in_memory
async def test_a_deferred_recipient_gets_the_e_mail_later_and_the_other_once(db):
    with MailRelay({"b@example.org": ["450 greylisted"] * 2}) as relay:
        async with Post(db, relay=relay).running() as post:
            await post.sender.raise_alert(ALERT)
            assert await post.outcome("smtp") == (1, 2, 0)
    assert relay.recipients == [["a@example.org"], ["b@example.org"]]
    assert len({letter["Message-ID"] for letter in relay.letters}) == 1


@in_memory
async def test_new_settings_mend_a_delivery_that_hangs(db, monkeypatch):
    monkeypatch.setattr(sender, "ATTEMPT_TIMEOUT", 0.2)
    with (
        HttpReceiver(endless(b"HTTP/1.1 200 -\r\nA: ", b"x", 0.02)) as slow,
        HttpReceiver() as hook,
    ):
        async with Post(db, slow).running() as post:
            await post.sender.raise_alert(ALERT)
            await eventually(lambda: post.counts("webhook")[1])
            monkeypatch.setattr(sender, "ATTEMPT_TIMEOUT", 30)
            post.settings = schema.Alerts(webhook_url=hook.url)
            await post.outcome("webhook")
    assert len(hook.requests) == 1


@in_memory
async def test_without_a_channel_an_alert_is_logged_once(db, caplog):
    alone = AlertSender(db, lambda: None, Metrics())
    assert [await alone.raise_alert(ALERT) for _ in range(2)] == [True, False]
    assert caplog.messages == [f'alert budget_soft_limit: Nearly spent {{"spent":{SPENT}}}']
    assert await pending(db) == 0
