"""Delivers an alert as an e-mail through an SMTP relay. smtplib blocks, so it runs on a thread."""

import asyncio
import logging
import smtplib
import socket
import ssl
from contextlib import closing, suppress
from decimal import Decimal
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import format_datetime
from pathlib import Path

import msgspec

from fairgate.infra.config import schema
from fairgate.infra.config.secrets import read_secret
from fairgate.infra.config.values import is_loopback
from fairgate.records.alerts.failure import Undelivered, network_reason
from fairgate.records.alerts.outbox import Delivery

MAX_SUBJECT_CHARS = 200

# Not every relay takes bytes beyond ASCII.
_POLICY = SMTP.clone(cte_type="7bit")
_DETAILS = msgspec.json.Decoder(dict[str, object], float_hook=Decimal)
_NESTED = msgspec.json.Encoder(decimal_format="number")

IMPLICIT_TLS_PORT = 465
CONNECT_TIMEOUT = 10.0

log = logging.getLogger("fairgate.alerts")


async def send_mail(settings: schema.Alerts, delivery: Delivery) -> None:
    """Makes one attempt, or raises `Undelivered` or `SecretError`. The caller limits the time."""
    if settings.smtp is None:
        raise Undelivered("the smtp block is no longer there")
    client = _SmtpClient(settings.smtp, settings.ca_file)
    try:
        await asyncio.to_thread(client.deliver, delivery)
    except smtplib.SMTPResponseException as error:
        raise Undelivered(f"SMTP {error.smtp_code}", final=_is_final(error.smtp_code)) from None
    except OSError as error:
        raise Undelivered(network_reason(error)) from None
    finally:
        # A thread cannot be cancelled, and must not send after the delivery's lease has ended.
        client.hang_up()


def compose(smtp: schema.Smtp, delivery: Delivery) -> bytes:
    message = EmailMessage(_POLICY)
    message["From"] = smtp.from_
    message["To"] = ", ".join(smtp.to)
    # The library decodes encoded words, and one of those can hide a line break.
    subject = one_line(delivery.subject).replace("=?", "= ?")
    message["Subject"] = f"[Fairgate] {subject[:MAX_SUBJECT_CHARS]}"
    message["Date"] = format_datetime(delivery.raised)
    message["Message-ID"] = f"<{delivery.id}@{smtp.from_.rpartition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"  # no out-of-office replies
    message.set_content(_text(delivery))
    return message.as_bytes()


def one_line(text: str) -> str:
    return " ".join("".join(char if char.isprintable() else " " for char in text).split())


def _text(delivery: Delivery) -> str:
    details = _DETAILS.decode(delivery.details_json)
    lines = [delivery.subject, ""]
    lines += (f"{name}: {_shown(value)}" for name, value in details.items())
    lines += ["", f"Raised as {delivery.kind} at {delivery.raised:%Y-%m-%d %H:%M:%S} UTC."]
    return "\n".join(map(one_line, lines))


def _shown(value: object) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value if isinstance(value, str) else _NESTED.encode(value).decode()


class _SmtpClient(smtplib.SMTP):
    """One connection to the relay, which another thread can cut with `hang_up`."""

    def __init__(self, settings: schema.Smtp, ca_file: Path | None) -> None:
        # Without a name of its own, smtplib would look one up in the DNS.
        super().__init__(local_hostname=socket.gethostname())
        self._host = settings.server.host  # what `starttls` checks the certificate against
        self._settings = settings
        self._ca_file = ca_file
        self._socket: socket.socket | None = None
        self._hung_up = False

    def deliver(self, delivery: Delivery) -> None:
        smtp = self._settings
        recipients = [each for each in dict.fromkeys(smtp.to) if each not in delivery.settled]
        if not recipients:
            return
        password = None if smtp.password_file is None else read_secret(smtp.password_file)
        address = smtp.server.host, smtp.server.port
        # TLS takes a socket over, so smtplib gets a duplicate and `hang_up` keeps the original.
        with socket.create_connection(address, CONNECT_TIMEOUT) as self._socket, closing(self):
            if self._hung_up:
                return
            self._socket.settimeout(None)
            self._greet(self._socket.dup())
            if smtp.username is not None and password is not None:
                self._sign_in(smtp.username, password)
            refused = self._submit(recipients, compose(smtp, delivery))
        _check_refusals(recipients, refused)

    def hang_up(self) -> None:
        self._hung_up = True
        if self._socket is not None:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)

    def _greet(self, sock: socket.socket) -> None:
        self.sock = sock
        implicit_tls = self._settings.server.port == IMPLICIT_TLS_PORT
        if implicit_tls:
            self.sock = self._tls().wrap_socket(sock, server_hostname=self._host)
        code, text = self.getreply()
        if code != 220:
            raise smtplib.SMTPConnectError(code, text)
        self.ehlo_or_helo_if_needed()
        if not implicit_tls and self.has_extn("starttls"):
            self.starttls(context=self._tls())
            self.ehlo_or_helo_if_needed()

    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self._ca_file)
        if self._ca_file is None and is_loopback(self._host):
            # A local relay tends to offer a self-signed certificate, and may go without TLS anyway.
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context

    def _sign_in(self, username: str, password: str) -> None:
        if not (isinstance(self.sock, ssl.SSLSocket) or is_loopback(self._host)):
            raise Undelivered("the relay offers no STARTTLS, so it does not get the password")
        if not self.has_extn("auth"):
            raise Undelivered("the relay offers no AUTH, but a username is set")
        if not password.isascii():
            raise Undelivered("password_file: the password must be ASCII")
        self.login(username, password)

    def _submit(self, recipients: list[str], message: bytes) -> dict[str, int]:
        """Sends the message, and returns the code of each recipient that was not accepted."""
        try:
            refused = self.sendmail(self._settings.from_, recipients, message)
        except smtplib.SMTPRecipientsRefused as error:
            # Nothing was sent. After a 421, that includes those who were accepted or never named.
            codes = {address: code for address, (code, _) in error.recipients.items()}
            return dict.fromkeys(recipients, 421) | codes
        # Not `quit`: waiting for its answer could make a delivered alert time out.
        with suppress(OSError):
            self.putcmd("QUIT")
        return {address: code for address, (code, _) in refused.items()}


def _check_refusals(recipients: list[str], refused: dict[str, int]) -> None:
    """Raises `Undelivered` if the relay deferred any recipient, or refused them all.

    One bad mailbox neither keeps the alert from the others nor makes them get it twice.
    """
    deferred = {address: code for address, code in refused.items() if not _is_final(code)}
    for address in refused.keys() - deferred.keys():
        log.warning("the relay refuses alerts for %s: SMTP %d", address, refused[address])
    if deferred:
        reason = f"SMTP {max(deferred.values())} for {', '.join(deferred)}"
        raise Undelivered(reason, settled=set(recipients) - deferred.keys())
    if len(refused) == len(recipients):
        raise Undelivered(f"SMTP {max(refused.values())} for every recipient", final=True)


def _is_final(code: int) -> bool:
    return 500 <= code < 600
