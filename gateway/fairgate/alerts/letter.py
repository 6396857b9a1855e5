"""An alert as the text of an e-mail."""

from decimal import Decimal
from email.message import EmailMessage
from email.policy import SMTP
from email.utils import format_datetime

import msgspec

from fairgate.alerts.outbox import Delivery
from fairgate.config import schema

MAX_SUBJECT_CHARS = 200

# Not every relay takes bytes beyond ASCII.
_POLICY = SMTP.clone(cte_type="7bit")
_DETAILS = msgspec.json.Decoder(dict[str, object], float_hook=Decimal)
_NESTED = msgspec.json.Encoder(decimal_format="number")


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
