"""Delivers an alert as one JSON POST."""

import asyncio
import ssl

import httpx
import msgspec

from fairgate.infra.config import schema
from fairgate.infra.config.secrets import read_secret
from fairgate.records.alerts.failure import Undelivered, network_reason
from fairgate.records.alerts.outbox import Delivery


async def send_webhook(settings: schema.Alerts, delivery: Delivery) -> None:
    """Makes one attempt, or raises `Undelivered` or `SecretError`. The caller limits the time."""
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
    """Builds the client. It blocks, since it loads certificates and may ask Vault."""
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
