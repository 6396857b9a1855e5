"""`hide_secrets`: what is a secret by its form, or by the name that it is given."""

import re
from itertools import pairwise

from fairgate_sidecars.guardrails.finders import tokens
from fairgate_sidecars.guardrails.finders.private_keys import PrivateKeys
from fairgate_sidecars.guardrails.finders.rules import Candidate, Rule

# A word also starts after an escape in a string literal or a URL.
_WORD_START = r"(?:\b|\\[nrt]|%[0-9A-F]{2}|_)"
_IS = r"""\\?["']?\]?[ \t]{0,16}(?::=|=>|=|:)[ \t]{0,16}(?:b?\\?["'`])?"""
_BASE64 = "[A-Za-z0-9_+/.~-]"
_TOKEN_NAMES = (
    "secret|token|credentials?|(?:api|access|secret|private|account|auth|app|client|master|license"
    "|signing|encryption|subscription)[_-]?key(?:[_-]base|-data)?|_auth"
)
_PASSWORD_NAMES = "password|passwd|passphrase|passwort|[_.]pass|_pwd|;pwd"

_WORDS = re.compile(r"(?:[A-Z]?[a-z]+|[A-Z]+)[0-9]{0,4}|[0-9]{1,4}")
_VARIABLE = re.compile(r"[$%<{\[(*#@&]|.*(?:\$\{|\$\(|\{\{|%\(|%s|\{\w*\}|\.\.\.|\*\*\*|(?i:xxxx))")
_STAND_IN = re.compile(
    r"(?i)(?:(?:my|your|the|db|some|new|old|test|a)[_ -]?)?"
    r"(?:pass(?:word|wd|phrase)?|pwd?|secret|token|key|x-oauth-basic|change_?me|redacted|example"
    r"|none|null|true|false|required|optional|string|bar|port|(?:%20| )\w+)(?:[_ -]here)?"
)
_VERSION = re.compile(r"(?:npm:|workspace:)?[\^~<>=v]*[0-9]+\.[0-9x*]+")
_CODE = re.compile(r"[A-Za-z_][\w-]*(?:[(\[<]|(?:\??\.|->|::)[A-Za-z_])|[~.]*/|\w+://|\\")
_NEXT_PARAMETER = re.compile(r"[&;,][A-Za-z_][\w ]*=|\\[nr]")


def _is_random(value: str) -> bool:
    """Whether it is no name made of words: those seldom change between kinds of character."""
    pieces = [piece for piece in re.split(r"[^A-Za-z0-9]+", value) if piece]
    kinds = [[(c.isdigit(), c.isupper()) for c in piece[:256]] for piece in pieces[:32]]
    changes = sum(a != b and a != (False, True) for each in kinds for a, b in pairwise(each))
    has_digit = any(digit for each in kinds for digit, _ in each)
    return changes >= max(2, sum(map(len, kinds)) / (8 if has_digit else 4.5))


def _is_name(value: str) -> bool:
    pieces = re.split(r"[_./-]+", value[:256])
    return len(pieces) > 2 and all(map(_WORDS.fullmatch, filter(None, pieces)))


def _prefixed(found: Candidate) -> bool:
    if found.label == "_" and not _is_random(found.value):
        return False
    return not _is_name(found.value) or _is_random(found.value)


def _in_url(found: Candidate) -> bool:
    found.narrow(0, len(found.value) - 1)
    return not (_VARIABLE.match(found.value) or _STAND_IN.fullmatch(found.value))


def _in_header(found: Candidate) -> bool:
    value = found.value
    is_basic = "basic" in found.label.lower() and value.endswith("=")
    has_digits = len(value) >= 12 and re.search("[0-9]{3}", value)
    return bool(is_basic or has_digits or _is_random(value)) and found.after() != "("


def _named_token(found: Candidate) -> bool:
    value = found.value
    if found.after() in ("(", "[") or _VERSION.match(value):
        return False
    if re.search(r"(?i)(?:page|next|continuation|publickey|sync|idempotency)_?$", found.before(16)):
        return False
    return _is_random(value) and not _is_name(value)


def _named_password(found: Candidate) -> bool:
    quote = found.label[-1] if found.label[-1] in "\"'`" else ""
    if quote:
        end = found.value.find(quote)
        found.narrow(0, len(found.value[:end].rstrip("\\")) if end >= 0 else 0)
    else:
        word = _NEXT_PARAMETER.split(found.value.split(" ")[0])[0]
        found.narrow(0, len(re.sub(r"""["'`].*""", "", word).rstrip(",;.:)]}\\")))
    value = found.value
    if len(value) < 6 or _VARIABLE.match(value) or _STAND_IN.fullmatch(value):
        return False
    if _VERSION.match(value) or _CODE.match(value) or re.search("[ \x80\xe1]", value):
        return False
    is_variable = found.label.isupper() and found.label.endswith("=") and " " not in found.label
    if re.fullmatch(r"[A-Za-z_-]+", value):
        return (is_variable and "_" not in value) or _is_random(value)
    if quote or is_variable:
        return True
    # Bare, it may be a name in a program.
    if re.fullmatch(r"(?i)\w*(?:pass|pwd|str|bytes)\w*|\w+_\w+", value):
        return _is_random(value) or bool(re.search("[0-9]{3}", value))
    return bool(re.search("[0-9]|[!@#$%]", value))


FINDERS: tuple[Rule | PrivateKeys, ...] = (
    PrivateKeys(),
    Rule("token", "|".join(tokens.UNMISTAKABLE), lambda found: True),
    Rule("token", f"{_WORD_START}({'|'.join(tokens.PREFIXED)})", _prefixed),
    Rule(
        "token",
        f"(?:{'|'.join(tokens.WEBHOOKS)})([A-Za-z0-9_/-]{{32,}})",
        lambda found: not _VARIABLE.match(found.value),
    ),
    Rule(
        "token",
        rf"(?i:authorization{_IS}(?:[a-z-]{{3,10}} +)?|\bbearer +)({_BASE64}{{8,}}=*)",
        _in_header,
    ),
    Rule("token", rf"(?i:(?:{_TOKEN_NAMES}){_IS}|[?&]sig=)((?:{_BASE64}|%[23][BDF]){{16,}}=*)", _named_token),
    Rule("password", r"""://[^\s:/?#"<>\xe1]{0,128}:([^\s/?#"<>`\\\xe1]{1,1000}@)""", _in_url),
    Rule("password", rf"(?i:(?:{_PASSWORD_NAMES}){_IS})([^\s][^\r\n\t]{{5,127}})", _named_password, retry=True),
)
