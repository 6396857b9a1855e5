"""Raises alerts and delivers them, each channel at its own pace.

An alert arrives at least once. It arrives twice only if the receiver took it and this could not be
recorded, and then with the same id.
"""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from time import time

from msgspec.structs import replace

from fairgate.infra.config import schema
from fairgate.infra.config.secrets import SecretError
from fairgate.infra.store import Database, StoreError
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.records.alerts.failure import Undelivered, retry_delay
from fairgate.records.alerts.mail import one_line, send_mail
from fairgate.records.alerts.outbox import Alert, Delivery, Outbox, details_json
from fairgate.records.alerts.webhook import send_webhook

ATTEMPT_TIMEOUT = 30.0
# Longer than a claim's transaction and its attempt can take together.
LEASE_SECONDS = 90.0
# How soon work is noticed that another process left behind.
POLL_SECONDS = 30.0
STORE_RETRY_SECONDS = 5.0
# At shutdown, the time that an attempt gets to end and be recorded.
GRACE_SECONDS = 2.0

_SENDERS = {"webhook": send_webhook, "smtp": send_mail}

log = logging.getLogger("fairgate.alerts")


class AlertSender:
    """Stores each new alert, and retries its deliveries until they succeed or expire."""

    def __init__(
        self, db: Database, settings: Callable[[], schema.Alerts | None], metrics: Metrics
    ) -> None:
        """`settings` is called at each attempt, so a reload applies to pending deliveries."""
        self._outbox = Outbox(db)
        self._settings = settings
        self._wakeups = {channel: asyncio.Event() for channel in _SENDERS}
        self._raised = metrics.counter("alerts_raised_total", "Alerts raised.", "kind")
        self._sent = metrics.counter("alerts_sent_total", "Alerts delivered.", "channel")
        self._retries = metrics.counter(
            "alert_retries_total", "Failed attempts to deliver that will be repeated.", "channel"
        )
        self._failures = metrics.counter(
            "alert_failures_total", "Deliveries that were given up.", "channel"
        )
        # From zero, or Prometheus would not see the first failure as an increase.
        for counter in (self._sent, self._retries, self._failures):
            counter.update({(channel,): 0 for channel in _SENDERS})

    async def raise_alert(self, alert: Alert) -> bool:
        """Logs an alert and queues it for delivery.

        False if its key was raised before, by any process. After a StoreError, call again.
        """
        channels = self._channels()
        if not await self._outbox.add(alert, channels, time()):
            return False
        self._announce(alert)
        for channel in channels:
            self._wakeups[channel].set()
        return True

    async def send_unstored(self, alert: Alert) -> None:
        """Logs an alert and delivers it from memory, for when the store cannot be written.

        It returns once every channel has taken it or been given up.
        """
        self._announce(alert)
        fields = alert.key, alert.kind, alert.subject, details_json(alert), round(time() * 1000)
        async with asyncio.TaskGroup() as tasks:
            for channel in self._channels():
                delivery = Delivery(channel, *fields, attempt=1, settled=frozenset())
                tasks.create_task(self._deliver_unstored(delivery))

    async def run(self) -> None:
        """Delivers until it is cancelled. The store must stay open until it has ended."""
        async with asyncio.TaskGroup() as tasks:
            for channel in _SENDERS:
                tasks.create_task(self._serve(channel))

    def _channels(self) -> list[str]:
        settings = self._settings() or schema.Alerts()
        targets = {"webhook": settings.webhook_url, "smtp": settings.smtp}
        return [channel for channel, target in targets.items() if target is not None]

    def _announce(self, alert: Alert) -> None:
        log.warning("alert %s: %s %s", alert.kind, one_line(alert.subject), details_json(alert))
        self._raised[(alert.kind,)] += 1

    async def _deliver_unstored(self, delivery: Delivery) -> None:
        while True:
            try:
                await _finish_on_cancel(self._attempt(delivery))
            except Undelivered as failure:
                delay = _next_delay(delivery, failure)
                self._count_failure(delivery, failure, delay)
                if delay is None:
                    return
                settled = delivery.settled | failure.settled
                delivery = replace(delivery, attempt=delivery.attempt + 1, settled=settled)
                await asyncio.sleep(delay)
            else:
                self._sent[(delivery.channel,)] += 1
                return

    async def _serve(self, channel: str) -> None:
        wakeup = self._wakeups[channel]
        while True:
            wakeup.clear()
            try:
                due = await self._outbox.next_due(channel)
                pause = POLL_SECONDS if due is None else min(due - time(), POLL_SECONDS)
                if pause <= 0:
                    await _finish_on_cancel(self._deliver_next(channel))
                    continue
            except StoreError as error:
                log.debug("alerts wait for the store: %s", error)
                pause = STORE_RETRY_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await wakeup.wait()

    async def _deliver_next(self, channel: str) -> None:
        delivery = await self._outbox.claim(channel, time(), LEASE_SECONDS)
        if delivery is None:
            return
        try:
            await self._attempt(delivery)
        except Undelivered as failure:
            await self._after_failure(delivery, failure)
        else:
            await _retry_until_stored(lambda: self._outbox.finish(delivery))
            self._sent[(channel,)] += 1

    async def _attempt(self, delivery: Delivery) -> None:
        try:
            async with asyncio.timeout(ATTEMPT_TIMEOUT):
                await _SENDERS[delivery.channel](self._settings() or schema.Alerts(), delivery)
        except Undelivered:
            raise
        except TimeoutError:
            raise Undelivered(f"no answer within {ATTEMPT_TIMEOUT:g} s") from None
        except SecretError as error:
            raise Undelivered(str(error)) from None
        except Exception as error:
            # One odd alert must not end all delivery. The error's text could quote a secret.
            raise Undelivered(f"unexpected {type(error).__name__}") from None

    async def _after_failure(self, delivery: Delivery, failure: Undelivered) -> None:
        if (delay := _next_delay(delivery, failure)) is None:
            await _retry_until_stored(lambda: self._outbox.finish(delivery))
        else:
            due = time() + delay
            await _retry_until_stored(lambda: self._outbox.postpone(delivery, due, failure.settled))
        self._count_failure(delivery, failure, delay)

    def _count_failure(self, delivery: Delivery, failure: Undelivered, delay: float | None) -> None:
        what = f"alert {one_line(delivery.key)} by {delivery.channel}, attempt {delivery.attempt}"
        if delay is None:
            log.error("giving up on %s: %s", what, failure)
            self._failures[(delivery.channel,)] += 1
            return
        if delivery.attempt.bit_count() == 1:  # a long outage has thousands of attempts
            log.warning("will retry %s: %s", what, failure)
        self._retries[(delivery.channel,)] += 1


def _next_delay(delivery: Delivery, failure: Undelivered) -> float | None:
    """The wait before the next attempt, or None to give up."""
    age = time() - delivery.raised_ms / 1000
    return None if failure.final else retry_delay(delivery.attempt, age, random.random())


async def _retry_until_stored(record: Callable[[], Awaitable[None]]) -> None:
    """Records an attempt's outcome; without it the alert is sent again when the lease ends."""
    while True:
        with suppress(StoreError):
            return await record()
        await asyncio.sleep(STORE_RETRY_SECONDS)


async def _finish_on_cancel(work: Coroutine[None, None, None]) -> None:
    """When cancelled, lets `work` go on for a moment, so that a restart rarely repeats it."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(TimeoutError, StoreError, Undelivered):
            await asyncio.wait_for(task, GRACE_SECONDS)
        raise
