"""E-mail and IP addresses."""

import re
import unicodedata
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address

from presidio_analyzer.predefined_recognizers import IpRecognizer

from fairgate_sidecars.guardrails.finders.presidio import OfflineEmailRecognizer, recognized
from fairgate_sidecars.guardrails.finders.rules import Candidate, Rule
from fairgate_sidecars.guardrails.finders.view import LETTER, UNSPACED

_EMAIL, _IPV6 = OfflineEmailRecognizer(), IpRecognizer()
_IPV4 = IpRecognizer([each for each in IpRecognizer.PATTERNS if each.name == "IPv4"])

_LABEL = rf"(?:[A-Za-z0-9{LETTER}-]{{1,63}}|[{UNSPACED}]{{1,20}})"
_MAILBOX = rf"(?:[A-Za-z0-9{LETTER}._%+'-]{{1,64}}|[{UNSPACED}]{{1,8}})"
_IMPERSONAL_MAILBOX = re.compile(r"(?i)git|hg|no-?reply|do-?not-?reply")
_IN_URL = re.compile(r"""://[^\s/?#"'<>,;|]*$""")
_LEAD = re.compile(r"(?:[rbfu]{1,2}')?[.%+'-]*")
# Attributes of a matrix product's right side, and the names of SSH algorithms.
_NO_DOMAIN = re.compile(r"(?:self|np|torch)\.|(?:openssh\.com|libssh\.org)$")

_VERSION = re.compile(
    r"(?i)(?:(?:version|release|\bver|\brev|\bv|build|section|\bsec|\brfc ?\d+|clause|chapter|\boid"
    r"|identifier|step)"
    r"""s?_*[\s"':=.,(>]{0,6}|[=<>~!]=|[\^~]|§ ?|[a-z_]-|[0-9]\.|(?<![/\w.])[A-Z]\w+/)$"""
)


def _email(found: Candidate) -> bool:
    before = found.before()
    escaped = before.endswith("\\") and found.value[0] in "nrt"
    found.narrow(escaped, len(found.value))
    lead = _LEAD.match(found.value)
    found.narrow(lead.end() if lead else 0, len(found.value.rstrip("-")))
    mailbox, at, domain = found.value.rpartition("@" if "@" in found.value else "%40")
    if not mailbox or _IMPERSONAL_MAILBOX.fullmatch(mailbox) or _NO_DOMAIN.match(domain):
        return False
    if _IN_URL.search(before):
        return False
    # A sentence may go on with no space after the address.
    ends = [m.start() for m in re.finditer(r"[.-]|(?<=[a-z])[\xe0A-Z]|(?<=\xe1)\xe1|$", domain)]
    written = found.written[len(mailbox + at) :]
    for end in reversed(ends[-12:]):
        if "." in domain[:end] and _is_mail_domain(written[:end]):
            found.narrow(0, len(mailbox + at) + end)
            return True
    return False


@lru_cache(maxsize=4096)
def _is_mail_domain(domain: str) -> bool:
    # The mailbox stays out of the window: Presidio's pattern is quadratic in its length.
    window = "a@" + re.sub("[\u2010-\u2013\u2212]", "-", unicodedata.normalize("NFKC", domain))
    return (0, len(window)) in recognized(_EMAIL, window)


def _ipv4(found: Candidate) -> bool:
    if re.match(
        r"\.[0-9]|-[a-z]|/[0-9]" if found.value.endswith(".0") else r"\.[0-9]", found.after(2)
    ):
        return False
    try:
        address = IPv4Address(found.value)
    except ValueError:
        return False
    if found.value.startswith("0.") or found.value.endswith(".0.0") or _is_impersonal(address):
        return False
    return not _VERSION.search(found.written_before()[-24:]) and bool(
        recognized(_IPV4, found.value)
    )


def _ipv6(found: Candidate) -> bool:
    if (
        re.search(r"(?:^|\W)[0-9A-Fa-f]{0,4}:$", found.before(6))
        and found.before(2)[0] in ":0123456789"
    ):
        return False
    if found.value.endswith(":") and not found.value.endswith("::"):
        found.narrow(0, len(found.value) - 1)
    if re.match(r"\w|/" if found.value.endswith("::") else r"\w", found.after(), re.ASCII):
        return False
    try:
        address = IPv6Address(found.value)
    except ValueError:
        return False
    groups = [group for group in found.value.split(":") if group]
    # Slices and scoped names have few groups, and fingerprints have short ones.
    if len(groups) < 4 and not (
        address.is_link_local or re.match(r"(?i)2[0-9a]..:|fd", found.value)
    ):
        return False
    if len(groups) < 2 or not re.search("[0-9]", found.value) or address.is_multicast:
        return False
    return bool(recognized(_IPV6, found.value))


def _is_impersonal(address: IPv4Address) -> bool:
    return (
        address.is_loopback or address.is_link_local or address.is_multicast or address.is_reserved
    )


RULES = (
    Rule("email", rf"{_MAILBOX}(?:@|%40){_LABEL}(?:\.{_LABEL}){{1,8}}", _email),
    Rule(
        "ip",
        r"(?:\b|\\[nrt])((?:[0-9]{1,3}\.){3}[0-9]{1,3})\b",
        _ipv4,
        after=r"[./-].",
    ),
    Rule("ip", r"\b[0-9A-Fa-f]{3,4}(?::[0-9A-Fa-f]{0,4}){2,8}", _ipv6),
)
