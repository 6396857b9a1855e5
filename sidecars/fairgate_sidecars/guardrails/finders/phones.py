"""Telephone numbers. They have no checksum, so the form or a word nearby must speak for one."""

import re
from collections.abc import Sequence
from functools import cache, partial

import phonenumbers
from presidio_analyzer.predefined_recognizers import PhoneRecognizer

from fairgate_sidecars.guardrails.finders.numbers import digits_of, stands_alone
from fairgate_sidecars.guardrails.finders.presidio import recognized
from fairgate_sidecars.guardrails.finders.rules import Candidate, Rule

DEFAULT_REGIONS = ("US", "FR", "GB", "DE")

_EXTENSION = r"(?: ?(?:x|ext\.? ?)[0-9]{1,6})?\b"
_INTERNATIONAL = rf"\(?\+[1-9](?:(?:[ .-]|\) ?|\)-| ?\(| - )?[0-9]){{6,17}}{_EXTENSION}"
_AMERICAN = (
    rf"(?:(?:00)?1[ .-])?(?:\([0-9]{{3}}\) ?[0-9]{{3}}[ .-]|[0-9]{{3}}[ .-][0-9]{{3}}[.-])"
    rf"[0-9]{{4}}{_EXTENSION}"
)
_ANY = rf"(?:\([0-9]{{1,5}}\) ?|\b)[0-9](?:[ ./-]?[0-9]){{5,23}}{_EXTENSION}"

_PHONE_WORD = re.compile(
    r"(?i)(?:(?<![a-z])(?:(?:tele|cell|smart)?phones?|t[eé]l|t[eé]l[eé](?:phone|fon\w*)|mobile?"
    r"|cell|fax"
    r"|whatsapp|sms|hotline|landline|portable|handy|rufnummer|m[oó]vil|celular|cellulare|msisdn"
    r"|(?:call|text|ring|reach) (?:me|us|him|her|them))(?:number|no)?(?![a-z])|电话|電話|手机"
    r"|전화|телефон|(?-i:[a-z](?:Phone|Mobile|Fax))|\bph[:.]|contact[ _]?(?:number|no\b)"
    r"|\b(?:my|mon|mi|meu|meine) (?:number|num[eé]ro|número|nummer)\b)"
    r"[^0-9\n]{0,24}\n?[^\w\n]{0,8}$"
)
# These also turn up beside other numbers, so the digits must be grouped as well.
_CONTACT_WORD = re.compile(
    r"(?i)\b(?:call|dial|ring|contact|reach|answer|messag|text|desk|office|home|appel|joign|joindre"
    r"|anruf|erreich|ll[aá]m|chiam)[a-zé]{0,6}\b[^0-9\n=(\[]{0,24}$"
)
_WORD_AFTER = r"[ -]\(?(?i:office|fax|mobile|cell|home|work)\b"
_DECIMAL = re.compile(r"\(?\+\d+\.\d+")
_DIALLED = re.compile(
    r"0\d{9,10}|\(\d{2,5}\) ?[\d .-]+|0[1-9]\d{0,3}(?:[ ./-]\d{2,8}){1,4}|00[1-9][\d .-]+"
)
_OTHER_NUMBER = re.compile(
    r"(?:19|20)\d\d([./-])[01]?\d\1[0-3]?\d\b.*|[0-3]?\d([./-])[0-3]?\d\2(?:19|20)\d\d\b.*"  # dates
    r"|\d+\.\d+|\d{1,3}(?:\.\d{1,3}){3}|\d\.\d+\.\d+|\d{3}-\d\d-\d{4}|(?:19|20)\d\d-(?:19|20)\d\d"
    r"|.*\b\d[ ./-]\d\b.*|\d{1,3}(?: 000)+|0?123456789?0?"
)


@cache
def _recognizer(region: str) -> PhoneRecognizer:
    return PhoneRecognizer(supported_regions=(region,))


def _is_valid(number: str, regions: Sequence[str]) -> bool:
    return any((0, len(number)) in recognized(_recognizer(region), number) for region in regions)


def _is_possible(number: str) -> bool:
    try:
        reason = phonenumbers.is_possible_number_with_reason(phonenumbers.parse(number))
    except phonenumbers.NumberParseException:
        return False
    return reason == phonenumbers.ValidationResult.IS_POSSIBLE


def _is_named(found: Candidate) -> bool:
    return bool(_PHONE_WORD.search(found.written_before()[-48:]))


def _international(found: Candidate) -> bool:
    value = found.value
    if re.search(r"(?<!\\)[0-9A-Za-z+/]$", found.before(2)) and not _is_named(found):
        return False
    if _DECIMAL.fullmatch(value) and not _is_named(found):
        return False
    if value.startswith("(") and ")" not in value:
        found.narrow(1, len(value))
    # What follows a space may be another number.
    ends = [match.start() for match in re.finditer(" |$", found.value) if match.start() >= 8]
    numbers = [found.value[:end] for end in reversed(ends) if found.value[end - 1].isdigit()]
    possible = [number for number in numbers if _is_possible(number)]
    for number in possible:
        if len(possible) == 1 and re.search("[ (-]", number):
            return found.narrow(0, len(number))
        if _is_valid(number, DEFAULT_REGIONS[:1]):
            return found.narrow(0, len(number))
    return bool(possible) and "." not in value and found.narrow(0, len(possible[0]))


def _american(found: Candidate) -> bool:
    mixed = "." in found.value[-6:] and " " in found.value and ")" not in found.value
    in_word = found.value[0] != "(" and re.search(r"(?<!\\)\w$", found.before(2), re.ASCII)
    return stands_alone(found) and not (mixed or in_word)


def _national(regions: Sequence[str] | None, found: Candidate) -> bool:
    number = re.split(" ?[xe]", found.value)[0]
    if re.search(r"[0-9][ ./:-]$", found.before(2)) and not number.startswith(("0", "(")):
        return False
    digits = digits_of(number)
    if not stands_alone(found) or _OTHER_NUMBER.fullmatch(number) or len(set(digits)) == 1:
        return False
    grouped = digits != number
    if 7 <= len(digits) <= 15 and (
        _is_named(found)
        or (grouped and _CONTACT_WORD.search(found.before(40)))
        or (grouped and re.match(_WORD_AFTER, found.after(10)))
    ):
        return True
    # With no word, it must be dialled as written. Many lists of numbers are valid somewhere.
    if not 8 <= len(digits) <= 14 or re.search(r"[0-9][ ./:-]$|[\\#/=_-]$", found.before(2)):
        return False
    if number.startswith(("0", "(")):
        is_dialled = len(digits) >= 9 and _DIALLED.fullmatch(number)
        return bool(is_dialled) and _is_valid(number, regions or DEFAULT_REGIONS)
    if regions is None and re.fullmatch(r"\d{3} \d{3} \d{4}", number):
        return _is_valid(number, ["US"])
    return grouped and regions is not None and _is_valid(number, regions)


def rules(regions: Sequence[str] | None) -> Sequence[Rule]:
    for region in regions or ():
        if region not in phonenumbers.SUPPORTED_REGIONS:
            raise ValueError(f'phone_regions: "{region}" is no country with telephone numbers')
    return (
        Rule("phone", _INTERNATIONAL, _international, retry=True),
        Rule("phone", _AMERICAN, _american, after="[.-].", retry=True),
        Rule("phone", _ANY, partial(_national, regions), after=f"[.-].|{_WORD_AFTER}"),
    )
