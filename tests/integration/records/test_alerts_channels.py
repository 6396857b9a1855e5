"""Single attempts to deliver, against a real HTTP server and a real SMTP relay."""

import asyncio
import socket

import pytest
from aiosmtpd.smtp import AuthResult
from msgspec import structs

from fairgate.infra.config import schema
from fairgate.records.alerts import mail
from fairgate.records.alerts.failure import GIVE_UP_SECONDS, Undelivered, retry_delay
from fairgate.records.alerts.mail import send_mail
from fairgate.records.alerts.outbox import Delivery
from fairgate.records.alerts.webhook import send_webhook
from tests.support.processes import free_port
from tests.support.receivers import HttpReceiver, MailRelay, answer, endless, private_tls

DETAILS = '{"spent":1E-7,"team":"é"}'
DELIVERY = Delivery("any", "key", "test", "Nearly spent", DETAILS, 86_400_000, 1, frozenset())
SECRET = schema.SecretRef("env", "ALERT_SECRET")
LOGIN = {"username": "gate", "password_file": SECRET}
A, B = "a@example.org", "b@example.org"

pytestmark = pytest.mark.filterwarnings("ignore:Session.login_data is deprecated")


@pytest.fixture(autouse=True)
def _secret(monkeypatch):
    monkeypatch.setenv("ALERT_SECRET", "hunter2")


@pytest.fixture
def remote(monkeypatch):
    """Has the relay treated as if it were on another machine."""
    monkeypatch.setattr(mail, "is_loopback", lambda host: False)


def by_mail(port, ca_file=None, from_="gate@example.org", **more):
    smtp = schema.Smtp(server=schema.Address("127.0.0.1", port), from_=from_, to=(A, B), **more)
    return schema.Alerts(smtp=smtp, ca_file=ca_file)


def guarded_relay(logins, **options):
    def check(server, session, envelope, mechanism, given):
        logins.append((given.login, given.password))
        return AuthResult(success=True)

    return MailRelay(authenticator=check, auth_require_tls=False, **options)


async def failure_of(attempt):
    with pytest.raises(Undelivered) as caught:
        await attempt
    assert "hunter2" not in str(caught.value)
    return caught.value


def test_waits_between_attempts_grow_until_the_alert_is_given_up():
    assert [retry_delay(n, 0, 0.5) for n in (1, 2, 6, 7, 5000)] == [2, 4, 64, 120, 120]
    assert [retry_delay(2, 0, chance) for chance in (0, 1)] == [3, 5]
    assert retry_delay(5000, GIVE_UP_SECONDS - 1, 0.5) == 120
    assert retry_delay(5000, GIVE_UP_SECONDS, 0.5) is None


async def test_the_webhook_posts_the_alert_as_json(monkeypatch):
    unending = endless(b"HTTP/1.1 200 -\r\n\r\n", b"x" * 65536)
    with HttpReceiver(unending) as hook, HttpReceiver() as proxy:
        for name, value in {"http_proxy": proxy.url, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
        settings = schema.Alerts(webhook_url=f"{hook.url}/v1/?a=b", webhook_token_file=SECRET)
        await send_webhook(settings, DELIVERY)
    [request] = hook.requests
    assert (request.method, request.path, proxy.requests) == ("POST", "/v1/?a=b", [])
    assert request.headers["Authorization"] == "Bearer hunter2"
    assert request.json() == {
        "id": request.headers["Idempotency-Key"],
        "key": "key",
        "kind": "test",
        "subject": "Nearly spent",
        "time": "1970-01-02T00:00:00Z",
        "details": {"spent": 1e-7, "team": "é"},
    }


@pytest.mark.parametrize(
    ("status", "final"),
    [(307, False), (400, True), (404, True), (408, False), (429, False), (503, False)],
)
async def test_only_some_webhook_statuses_are_final(status, final):
    with HttpReceiver(answer(status, b"hunter2", "Location: /elsewhere\r\n")) as hook:
        failed = await failure_of(send_webhook(schema.Alerts(webhook_url=hook.url), DELIVERY))
    assert (failed.final, len(hook.requests)) == (final, 1)


async def test_a_webhook_with_a_private_authority_needs_ca_file(tmp_path):
    tls, ca_file = private_tls(tmp_path)
    with HttpReceiver(tls=tls) as hook:
        failed = await failure_of(send_webhook(schema.Alerts(webhook_url=hook.url), DELIVERY))
        assert ("not trusted" in str(failed), failed.final, hook.requests) == (True, False, [])
        await send_webhook(schema.Alerts(webhook_url=hook.url, ca_file=ca_file), DELIVERY)
    assert len(hook.requests) == 1


async def test_a_receiver_that_is_down_is_a_failed_attempt():
    port = free_port()
    settings = structs.replace(by_mail(port), webhook_url=f"http://127.0.0.1:{port}/hunter2")
    for send in (send_webhook, send_mail):
        failed = await failure_of(send(settings, DELIVERY))
        assert (str(failed), failed.final) == ("connection refused", False)


@pytest.mark.parametrize(
    "subject", ["é\r\nBcc: c@example.org", "é\u2028Bcc: c", "é =?utf-8?q?=0D=0ABcc:_c?=", "é" * 999]
)
async def test_the_e_mail_carries_the_alert(subject):
    domain = "long." * 15 + "example.org"
    with MailRelay() as relay:
        delivery = structs.replace(DELIVERY, subject=subject)
        await send_mail(by_mail(relay.port, from_=f"gate@{domain}"), delivery)
    [letter] = relay.letters
    assert (relay.recipients, letter["Bcc"], letter["To"]) == ([[A, B]], None, f"{A}, {B}")
    assert letter["Subject"].startswith("[Fairgate] é")
    assert letter["Subject"].isprintable()
    assert dict(letter.raw_items())["Message-ID"].strip() == f"<{DELIVERY.id}@{domain}>"
    assert {"spent: 0.0000001", "team: é"} <= set(letter.get_content().splitlines())


@pytest.mark.parametrize(
    ("replies", "final", "settled"),
    [
        ({"DATA": ["451 hunter2"]}, False, set()),
        ({"DATA": ["554 hunter2"]}, True, set()),
        ({A: ["550 no"], B: ["550 no"]}, True, set()),
        ({A: ["550 no"], B: ["450 later"]}, False, {A}),
        ({B: ["421 closing"]}, False, set()),
    ],
)
async def test_only_5xx_smtp_replies_are_final(replies, final, settled):
    with MailRelay(replies) as relay:
        failed = await failure_of(send_mail(by_mail(relay.port), DELIVERY))
    assert (failed.final, failed.settled, relay.letters) == (final, settled, [])


async def test_one_unknown_mailbox_does_not_stop_the_e_mail(caplog):
    with MailRelay({A: ["550 no"]}) as relay:
        await send_mail(by_mail(relay.port), DELIVERY)
    assert relay.recipients == [[B]]
    assert f"refuses alerts for {A}" in caplog.text


@pytest.mark.parametrize("option", ["tls_context", "ssl_context"], ids=["starttls", "implicit"])
async def test_the_password_goes_only_to_a_trusted_relay(option, remote, tmp_path, monkeypatch):
    tls, ca_file = private_tls(tmp_path)
    logins = []
    with guarded_relay(logins, **{option: tls}) as relay:
        if option == "ssl_context":
            monkeypatch.setattr(mail, "IMPLICIT_TLS_PORT", relay.port)
        failed = await failure_of(send_mail(by_mail(relay.port, **LOGIN), DELIVERY))
        assert ("not trusted" in str(failed), logins) == (True, [])
        await send_mail(by_mail(relay.port, ca_file, **LOGIN), DELIVERY)
    assert (logins, relay.encrypted) == ([(b"gate", b"hunter2")], [True])


async def test_no_password_without_tls_off_loopback(remote):
    logins = []
    with guarded_relay(logins) as relay:
        failed = await failure_of(send_mail(by_mail(relay.port, **LOGIN), DELIVERY))
    assert ("no STARTTLS" in str(failed), logins, relay.offered) == (True, [], [])


async def test_a_password_that_smtplib_cannot_send_is_named_as_the_cause(monkeypatch):
    monkeypatch.setenv("ALERT_SECRET", "hunter2é")
    with guarded_relay([]) as relay:
        failed = await failure_of(send_mail(by_mail(relay.port, **LOGIN), DELIVERY))
    assert (str(failed), failed.final) == ("password_file: the password must be ASCII", False)


@pytest.mark.parametrize("self_signed", [False, True])
async def test_a_local_relay_needs_no_trusted_certificate(tmp_path, self_signed):
    logins = []
    tls = private_tls(tmp_path, "relay.example")[0] if self_signed else None
    with guarded_relay(logins, tls_context=tls) as relay:
        await send_mail(by_mail(relay.port, **LOGIN), DELIVERY)
    assert (len(logins), relay.encrypted) == (1, [self_signed])


async def test_a_cancelled_attempt_hangs_up_on_a_silent_relay():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        attempt = asyncio.create_task(send_mail(by_mail(silent.getsockname()[1]), DELIVERY))
        line, _ = await asyncio.to_thread(silent.accept)
        attempt.cancel()
        with line:
            line.settimeout(30)
            assert await asyncio.to_thread(line.recv, 1) == b""
    assert attempt.cancelled()
