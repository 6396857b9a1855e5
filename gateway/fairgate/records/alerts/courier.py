"""Raises alerts and delivers them, each channel at its own pace.

An alert arrives at least once. It arrives twice only if the receiver took it and this could not be
recorded, and then with the same id.

An alert as one JSON POST.
"""

import asyncio
import logging
import random
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from time import time

import httpx
import msgspec

from fairgate.infra.config import schema
from fairgate.infra.config.secrets import SecretError, read_secret
from fairgate.infra.store import Database, StoreError
from fairgate.infra.telemetry.metrics import Metrics
from fairgate.records.alerts.failure import Undelivered, network_reason, retry_delay
from fairgate.records.alerts.mail import one_line, send_mail
from fairgate.records.alerts.outbox import Alert, Delivery, Outbox, details_json


async def send_webhook(settings: schema.Alerts, delivery: Delivery) -> None:
    """Raises Undelivered or SecretError. The caller limits the time."""
    if settings.webhook_url is None:
        raise Undelivered("webhook_url is no longer set")
    client = await asyncio.to_thread(_client, settings)
    headers = {"Content-Type": "application/json", "Idempotency-Key": delivery.id}
    request = client.stream("POST", settings.webhook_url, content=_body(delivery), headers=headers)
    try:
        # The status says it all, so the body is never read, however long it is.
        async with client, request as response:
            status = response.status_code
    except (httpx.HTTPError, OSError) as error:
        raise Undelivered(network_reason(error)) from None
    if 300 <= status < 400:
        raise Undelivered(f"HTTP {status}, and redirects are not followed")
    if not 200 <= status < 300:
        raise Undelivered(f"HTTP {status}", final=400 <= status < 500 and status not in (408, 429))


def _client(settings: schema.Alerts) -> httpx.AsyncClient:
    """Blocks: it loads certificates and may ask Vault."""
    headers = {"User-Agent": "fairgate"}
    if settings.webhook_token_file is not None:
        headers["Authorization"] = f"Bearer {read_secret(settings.webhook_token_file)}"
    return httpx.AsyncClient(
        headers=headers,
        verify=ssl.create_default_context(cafile=settings.ca_file),
        trust_env=False,
        follow_redirects=False,
        timeout=None,
    )


def _body(delivery: Delivery) -> bytes:
    return msgspec.json.encode(
        {
            "id": delivery.id,
            "key": delivery.key,
            "kind": delivery.kind,
            "subject": delivery.subject,
            "time": delivery.raised,
            "details": msgspec.Raw(delivery.details_json),
        }
    )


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
    def __init__(
        self, db: Database, settings: Callable[[], schema.Alerts | None], metrics: Metrics
    ) -> None:
        """`settings` is asked at each attempt, so a reload also mends what is pending."""
        self._outbox = Outbox(db)
        self._settings = settings
        self._news = {channel: asyncio.Event() for channel in _SENDERS}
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
        """False if its key was raised before, by any process. After a StoreError, call again."""
        settings = self._settings() or schema.Alerts()
        targets = {"webhook": settings.webhook_url, "smtp": settings.smtp}
        channels = [channel for channel, target in targets.items() if target is not None]
        if not await self._outbox.add(alert, channels, time()):
            return False
        log.warning("alert %s: %s %s", alert.kind, one_line(alert.subject), details_json(alert))
        self._raised[(alert.kind,)] += 1
        for channel in channels:
            self._news[channel].set()
        return True

    async def run(self) -> None:
        """Delivers until it is cancelled. The store must stay open until it has ended."""
        async with asyncio.TaskGroup() as tasks:
            for channel in _SENDERS:
                tasks.create_task(self._serve(channel))

    async def _serve(self, channel: str) -> None:
        news = self._news[channel]
        while True:
            news.clear()
            try:
                due = await self._outbox.next_due(channel)
                pause = POLL_SECONDS if due is None else min(due - time(), POLL_SECONDS)
                if pause <= 0:
                    await _with_grace(self._deliver_next(channel))
                    continue
            except StoreError as error:
                log.debug("alerts wait for the store: %s", error)
                pause = STORE_RETRY_SECONDS
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await news.wait()

    async def _deliver_next(self, channel: str) -> None:
        delivery = await self._outbox.claim(channel, time(), LEASE_SECONDS)
        if delivery is None:
            return
        try:
            await self._attempt(delivery)
        except Undelivered as failure:
            await self._after_failure(delivery, failure)
        else:
            await _insist(lambda: self._outbox.finish(delivery))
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
        now, attempt = time(), delivery.attempt
        delay = retry_delay(attempt, now - delivery.raised_ms / 1000, random.random())
        what = f"alert {one_line(delivery.key)} by {delivery.channel}, attempt {attempt}"
        if failure.final or delay is None:
            await _insist(lambda: self._outbox.finish(delivery))
            log.error("giving up on %s: %s", what, failure)
            self._failures[(delivery.channel,)] += 1
            return
        await _insist(lambda: self._outbox.postpone(delivery, now + delay, failure.settled))
        if attempt.bit_count() == 1:  # a long outage has thousands of attempts
            log.warning("will retry %s: %s", what, failure)
        self._retries[(delivery.channel,)] += 1


async def _insist(record: Callable[[], Awaitable[None]]) -> None:
    """An outcome that is dropped would have the alert sent again when the lease ends."""
    while True:
        with suppress(StoreError):
            return await record()
        await asyncio.sleep(STORE_RETRY_SECONDS)


async def _with_grace(work: Coroutine[None, None, None]) -> None:
    """When cancelled, lets `work` go on for a moment, so that a restart rarely repeats it."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(TimeoutError, StoreError):
            await asyncio.wait_for(task, GRACE_SECONDS)
        raise
