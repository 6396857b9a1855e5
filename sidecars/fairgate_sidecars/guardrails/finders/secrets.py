"""The detector of `hide_secrets`: finds a secret by its form, or by the name that it is given."""

import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from itertools import pairwise

from fairgate.infra.config.schema.guardrails import Guardrail
from fairgate_sidecars.guardrails.finders.rules import (
    Candidate,
    Finder,
    Hit,
    Rule,
    beginnings,
    compile_bytes,
)

# The most that may stand between two lines of a key: headers, line numbers, quotes, a short line.
MAX_GAP = 200

_KIND = r"[A-Z0-9 ]{0,24}PRIVATE KEY(?: BLOCK)? ?-{4,5}"
_BEGIN = rf"-{{4,5}} ?BEGIN {_KIND}"
_LONGEST_STEP = 64
_STEP = re.compile(
    rf"(?P<end>-{{4,5}} ?END {_KIND})|(?P<other>-{{4,5}} ?(?:BEGIN|END) )".encode()
    + rb"|[A-Za-z0-9+/]{32}"
)
_LINE = re.compile(rb"[A-Za-z0-9+/]*=*")
_SHORT_BODY = re.compile(rb"(?:\s|\\[nr])*(?:[A-Za-z0-9+/=]{8,}+(?:\s|\\[nr])*+)++")
_REST = re.compile(rb"(?:\r?\n|\\n)[A-Za-z0-9+/]+=*(?=[\r\n\\\"]|\Z)")


class PrivateKeys:
    """Finds keys in PEM or PGP armour, also when quoted, numbered, diffed or cut short."""

    category = "private_key"

    def __init__(self) -> None:
        self._begin = compile_bytes(_BEGIN).search
        self._begun = compile_bytes(beginnings(_BEGIN)).search

    def hits(self, text: str, view: bytes, start: int) -> Iterator[Hit]:
        return (hit for hit, _ in self._blocks(view, start))

    def open_from(self, text: str, view: bytes, start: int) -> int:
        still_open = (hit.origin for hit, read in self._blocks(view, start) if read >= len(view))
        return min(next(still_open, len(view)), int(self._begun(view, start).start()))

    def _blocks(self, view: bytes, start: int) -> Iterator[tuple[Hit, int]]:
        while header := self._begin(view, start):
            start, read = _end_of_body(view, header.end())
            category = self.category if start > header.end() else ""
            yield Hit(header.start(), header.start(), start, category), read


def _end_of_body(view: bytes, body: int) -> tuple[int, int]:
    """Where the key ends, and how far that was read. Code that only names the armour has none."""
    end = body
    while True:
        horizon = end + MAX_GAP + _LONGEST_STEP
        step = _STEP.search(view, end, horizon)
        if step and step.start() - end <= MAX_GAP:
            if step["end"]:
                is_key = end > body or _SHORT_BODY.fullmatch(view, body, step.start())
                return step.end() if is_key else body, step.end()
            if not step["other"] and (line := _LINE.match(view, step.start())):
                end = line.end()
                continue
        rest = _REST.match(view, end, horizon) if end > body else None
        return rest.end() if rest else end, horizon


_A = "[A-Za-z0-9]"
_U = "[A-Za-z0-9_-]"
_H = "[0-9a-f]"

# The formats of vendors' tokens. A length is a minimum, so that no tail is left in clear.
# No word or encoded data begins like these, so they count wherever they stand.
UNMISTAKABLE = (
    rf"gh[pousr]_{_A}{{30,}}",  # GitHub
    r"github_pat_[A-Za-z0-9_]{22,}",
    rf"gl(?:pat|dt|rt|ptt|cbt|oas|soat|agent)-{_U}{{20,}}(?:\.[0-9a-z]{{2}}\.[0-9a-z]{{9,}})?",
    rf"sk-(?:ant|proj|svcacct|admin|or-v1)-{_U}{{20,}}",  # Anthropic, OpenAI, OpenRouter
    rf"[sr]k_(?:live|test)_{_A}{{16,}}",  # Stripe
    r"whsec_[A-Za-z0-9+/]{24,}=*",
    r"xox[abceoprs]-[0-9][A-Za-z0-9-]{9,}",  # Slack
    r"xapp-[0-9]-[A-Za-z0-9-]{20,}",
    rf"GOCSPX-{_U}{{24,}}",  # Google
    rf"pypi-Ag{_U}{{40,}}",
    rf"rubygems_{_H}{{48,}}",
    rf"dckr_(?:pat|oat)_{_U}{{24,}}",  # Docker
    rf"do[opr]_v1_{_H}{{64,}}",  # DigitalOcean
    rf"shp(?:at|ca|pa|ss)_{_A}{{32,}}",  # Shopify
    rf"pscale_(?:tkn|pw|oauth)_{_U}{{32,}}",  # PlanetScale
    r"ops_eyJ[A-Za-z0-9+/_-]{100,}=*",  # 1Password
    rf"access_token\$production\${_A}{{16}}\${_H}{{32,}}",  # Braintree
    r"AGE-SECRET-KEY-1[0-9A-Z]{58,}",
)

# These count at the start of a word.
PREFIXED = (
    rf"fga?-{_U}{{32,}}",  # Fairgate
    rf"sk-{_U}{{20,}}",  # OpenAI and the many who copy it
    r"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b",  # AWS
    r"ABSKQmVkcm9ja0FQSUtleS[A-Za-z0-9+/]{40,}=*",
    rf"AIza{_U}{{35,}}",  # Google
    rf"ya29\.{_U}{{20,}}(?:\.{_U}{{20,}})*",
    r"[A-Za-z0-9_~.]{3}[0-9]Q~[A-Za-z0-9_~.-]{31,}",  # Microsoft Entra
    rf"(?:hf|api_org)_{_A}{{30,}}",  # Hugging Face
    rf"(?:npm|gsk|r8|ntn|lin_api|sbp|pcsk)_{_A}{{32,}}",  # npm, Groq, Replicate, Notion, Linear…
    rf"(?:xai|pplx|tvly|pul)-{_A}{{32,}}",  # xAI, Perplexity, Tavily, Pulumi
    rf"(?:nvapi|tskey|xkeysib|PMAK|NRAK)-{_U}{{27,}}",  # NVIDIA, Tailscale, Brevo, Postman…
    rf"(?:glsa|lsv2|sb_secret|wandb_v1|figd|sq[apu])_{_U}{{30,}}",  # Grafana, LangSmith, Supabase…
    r"(?:glc|sntry[su])_[A-Za-z0-9+/=_]{32,}",  # Grafana Cloud, Sentry
    rf"hv[sbr]\.{_U}{{24,}}",  # Vault
    rf"{_A}{{14}}\.atlasv1\.{_U}{{60,}}",  # Terraform
    rf"dp\.(?:pt|st|sa|ct)\.(?:[a-z0-9_-]{{1,35}}\.)?{_A}{{40,}}",  # Doppler
    rf"SG\.{_U}{{20,24}}\.{_U}{{39,}}",  # SendGrid
    rf"(?:SK|dapi|key-){_H}{{32}}\b",  # Twilio, Databricks, Mailgun
    rf"sq0(?:atp|csp)-{_U}{{22,}}",  # Square
    r"ATATT3[A-Za-z0-9_=-]{100,}",  # Atlassian
    rf"[0-9]{{8,10}}:AA{_U}{{32,}}",  # Telegram
    rf"1//0{_U}{{40,}}",  # Google's refresh tokens
    rf"[MNO][DTjz]{_A}{{22,24}}\.{_U}{{6}}\.{_U}{{27,}}",  # Discord
    rf"EAA[B-Za-z]{_A}{{90,}}",  # Meta
    rf"sl\.(?:u\.)?{_U}{{130,}}",  # Dropbox
    rf"pat{_A}{{14}}\.{_H}{{64,}}",  # Airtable
    rf"pat-(?:na|eu)[0-9]-{_H}{{8}}-[0-9a-f-]{{27,}}",  # HubSpot
    rf"{_H}{{32}}-us[0-9]{{1,2}}\b",  # Mailchimp
    rf"(?:AKCp|cmVmdGtuOjAx){_A}{{50,}}",  # Artifactory
    rf"(?:sk|secret|nfp|bkua|csk)[_-]{_A}{{36,}}",  # ElevenLabs, Notion, Netlify, Buildkite…
    rf"(?:fo1_|CCIPAT_|HRKU-){_U}{{36,}}",  # Fly, CircleCI, Heroku
    rf"re_{_A}{{8}}_{_A}{{24,}}",  # Resend
    rf"(?:LTAI{_A}{{20}}|AKID{_A}{{32}}|ATBB{_A}{{32}}|oy2[a-z0-9]{{43}})\b",  # Alibaba, Tencent…
    rf"GR1348941{_U}{{20,}}",  # GitLab's runners
    rf"sk\.eyJ{_U}{{20,200}}\.{_U}{{20,}}",  # Mapbox
    r"dt0[a-z][0-9]{2}\.[A-Z0-9]{24}\.[A-Z0-9]{64,}",  # Dynatrace
    # JWT and JWE. The header is bounded, or any JSON in base64 would keep a stream waiting.
    rf"eyJ{_U}{{8,1000}}\.(?:e[wy]{_U}+|{_U}{{0,3}}\.{_U}{{8,}}|{_U}{{32,}})(?:\.{_U}{{8,}})*",
)

# The secret is what follows these.
WEBHOOKS = (
    r"hooks\.slack\.com/(?:services|workflows|triggers)/",
    r"discord(?:app)?\.com/api/webhooks/",
)


# A word also starts after an escape in a string literal or a URL.
_WORD_START = r"(?:\b|\\[nrt]|%[0-9A-F]{2}|_)"
_IS = (
    r"""\\?["']?\]?(?:,?\s{1,24}"?value"?)?"""  # as in a list of names and values
    r"""[ \t]{0,16}(?:: ?&?(?i:str|string) ?=|:=|=>|=|:)[ \t]{0,16}(?:b?\\?["'`])?"""
)
# In a sentence, a command, an element or a call. These say less than an assignment does.
_BESIDE = r"""(?:(?: is:?)? ["'`]?|>|["'], ?["'])"""
_BASE64 = "[A-Za-z0-9_+/.~-]"
_TOKEN_NAMES = (
    "secret|token|credentials?|(?:api|access|secret|private|account|auth|app|client|master|license"
    '|signing|encryption|subscription)[ _-]?key(?:[_-]base|-data)?|[_"]auth|(?-i:_KEY)'
)
_PARAMETERS = r"(?:[?&](?:sig|key)|\b(?:j?sessionid|phpsessid))="
_PASSWORD_IS = (
    r"(?i:(?:password|passwd|passphrase|passwort|kennwort|mot de passe|contrase[n\xe0]a|\bsenha"
    rf"|[_.]pass|(?:_|\b)pwd){_IS}|password>|(?:with password|identified by) '"
    r"""|define\( ?["']\w{0,24}password["'], ?["']"""
    r"""|(?:--password|password is:?|\blogin \S{1,64}\s{1,8}password) ["'`]?)"""
)
# As Kubernetes keeps them. Base64 spells three bytes at a time.
_ENCODED_KEYS = "|".join(
    b64encode(f"-----BEGIN {kind}PRIVATE KEY".encode()[:21]).decode()
    for kind in ("", "RSA ", "EC ", "OPENSSH ", "ENCRYPTED ")
)

_WORDS = re.compile(r"(?:[A-Z]?[a-z]+|[A-Z]+)[0-9]{0,4}|[0-9]{1,4}")
_VARIABLE = re.compile(
    r"[<{\[(]|[$%@&*][A-Za-z_]+[0-9]?%?$|\$[A-Z_0-9]+$|\$env:|!(?:Ref|Sub|vault)"
    r"|.*(?:[$#]\{|\$\(|\{\{|%\(|%s|\{\w*\}|\.\.\.|\*\*\*|(?i:xxxx))"
)
_STAND_IN = re.compile(
    r"(?i)(?:(?:my|your|the|db|some|new|old|test|a)[_ -]?)?"
    r"(?:pass(?:word|wd|phrase)?|pwd?|[a-z_]*(?:token|key|_secret)|x-oauth-basic|change_?me|redacted"
    r"|example|none|null|true|false|required|optional|string|bar|port)(?:[_ -]here|\?)?"
)
_VERSION = re.compile(r"(?:npm:|workspace:)?[\^~<>=v]*[0-9]+\.[0-9x*]+")
_CODE = re.compile(r"[!*&]*[A-Za-z_][\w-]*(?:[(\[<]|(?:[?!]?\.|->|::)[A-Za-z_])|[A-Za-z_]+[?!]$")
_PLACE = re.compile(r"[~.]*/[a-z]+/|\w+://|arn:|\\")
_END_OF_VALUE = re.compile(r"""[ "'`]|[&;,][A-Za-z_][\w ]*[=:.]|\\[nr]""")
# Cursors and request ids are called tokens too, and a resource's name may hold the word.
_NOT_SECRET = re.compile(
    r"(?i)(?:page|pagination|next|continuation|publickey|sync|idempotency|request|lock|:(?=:)"
    r"|[0-9]{12}|public|pub|publishable|site|cache|gpg|pgp|host|partition|object)[_: ]?$"
)
_TAKES_PASSWORD = re.compile(
    r"\b(?:(?:mysql\w*|mariadb)\b[^\n|;&]* -p|(?:sshpass|login\b[^\n|;&]*) -p ?"
    r"|curl\b[^\n|;&]* (?:-u|--user)[ =]?\S+:)[\"']?$"
)


def _is_random(value: str) -> bool:
    """Whether it looks random. Names made of words seldom change between kinds of character."""
    pieces = [piece for piece in re.split(r"[^A-Za-z0-9]+", value) if piece]
    kinds = [[(c.isdigit(), c.isupper()) for c in piece[:256]] for piece in pieces[:32]]
    changes = sum(a != b and a != (False, True) for each in kinds for a, b in pairwise(each))
    has_digit = any(digit for each in kinds for digit, _ in each)
    return changes >= max(2, sum(map(len, kinds)) / (8 if has_digit else 4.5))


def _is_name(value: str) -> bool:
    pieces = re.split(r"[_./-]+", value[:256])
    return len(pieces) > 2 and all(map(_WORDS.fullmatch, filter(None, pieces)))


def _is_class_name(value: str) -> bool:
    if value.endswith(("Key", "Token", "Secret")):
        return True
    words = re.findall("[A-Z][a-z]{2,}", value[:256])
    is_wordy = len(words) > 1 and 2 * sum(map(len, words)) >= len(value.rpartition(".")[2])
    return is_wordy and len(re.findall("[0-9]+", value[:256])) <= 2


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
    if value.startswith("AWS4-") or _VARIABLE.match(value):
        return False
    return bool(is_basic or has_digits or _is_random(value)) and found.after() != "("


def _named_token(found: Candidate) -> bool:
    value = found.value
    if found.after() in ("(", "[") or _VERSION.match(value) or _VARIABLE.match(value):
        return False
    if _NOT_SECRET.search(found.before(16)):
        return False
    if found.label.endswith(" ") and _is_class_name(value):
        return False
    has_digits = value.isalnum() and not value.isdigit() and re.search("[0-9]{4}", value)
    return bool(has_digits) or (_is_random(value) and not _is_name(value))


def _beside_name(found: Candidate) -> bool:
    found.narrow(0, len(found.value.rstrip(".")))
    value = found.value
    is_mixed = re.search("[0-9]", value) and not re.search(r"\.|/[a-z]+/", value)
    return bool(is_mixed) and _is_random(value) and _named_token(found)


def _with_signs(found: Candidate) -> bool:
    """Accepts the secret keys that frameworks make of letters, digits and punctuation."""
    value = found.value
    if found.after() != found.label[-1] or re.search(r"^[$%<]|[{}\[\\]", value):
        return False
    return bool(re.search("[!@#$%^&*]", value) and re.search("[0-9]", value)) and _is_random(value)


def _in_command(found: Candidate) -> bool:
    if _VARIABLE.match(found.value) or _STAND_IN.fullmatch(found.value):
        return False
    return bool(_TAKES_PASSWORD.search(found.before() + found.label))


def _named_password(found: Candidate) -> bool:
    label = found.label
    closer = "</" if label.lower() == "password>" else label[-1]
    quoted = closer in ("</", '"', "'", "`")
    if quoted:
        inside, closed, _ = found.value.partition(closer)
        found.narrow(0, len(inside.rstrip("\\")) if closed else 0)
    else:
        found.narrow(0, len(_END_OF_VALUE.split(found.value)[0].rstrip(",;.:)]}\\")))
    value = found.value
    if len(value) < 6 or re.search("[ \x80\xe1]", value) or _STAND_IN.fullmatch(value):
        return False
    if _VARIABLE.match(value) or _VERSION.match(value) or _PLACE.match(value):
        return False
    if label.startswith("PWD") and re.match(r"/|\w:", value):  # the shell's working directory
        return False
    is_literal = quoted or bool(re.fullmatch("[A-Z_.;]+=", label))
    if _CODE.match(value) and not (is_literal and re.search("[0-9]", value)):
        return False
    if re.fullmatch(r"[A-Za-z\xe0_-]+", value):
        is_word = value.isalpha() and value.islower() and not re.search("pass|pwd", value)
        return (is_literal and is_word and "=" in label) or _is_random(value)
    if is_literal:
        return True
    # Bare, it may be a name in a program, or a word in a sentence.
    if re.fullmatch(r"(?i)\w*(?:pass|pwd|str|bytes)\w*|\w+[_-]\w+|(?:base|sha|utf)\d+", value):
        return _is_random(value) or bool(re.search("[0-9]{3}$", value))
    return bool(re.search("[0-9]|[!@#$%].", value))


_FINDERS: tuple[Rule | PrivateKeys, ...] = (
    PrivateKeys(),
    Rule("private_key", f"(?:{_ENCODED_KEYS})[A-Za-z0-9+/]{{64,}}=*", lambda found: True),
    Rule("token", "|".join(UNMISTAKABLE), lambda found: True),
    Rule("token", f"{_WORD_START}({'|'.join(PREFIXED)})", _prefixed),
    Rule(
        "token",
        f"(?:{'|'.join(WEBHOOKS)})([A-Za-z0-9_/-]{{32,}})",
        lambda found: not _VARIABLE.match(found.value),
    ),
    Rule(
        "token",
        rf"(?i:authorization{_IS}(?:[a-z-]{{3,10}} {{1,8}})?|\bbearer {{1,8}})({_BASE64}{{8,}}=*)",
        _in_header,
    ),
    Rule(
        "token",
        rf"(?i:(?:{_TOKEN_NAMES}){_IS}|{_PARAMETERS})((?:{_BASE64}|%[23][BDF]){{16,}}=*)",
        _named_token,
    ),
    Rule("token", f"(?i:(?:{_TOKEN_NAMES}){_BESIDE})({_BASE64}{{20,}}=*)", _beside_name),
    Rule("token", rf"""(?i:secret(?:_?key)?){_IS}([^\s"'`]{{16,128}})""", _with_signs),
    Rule(
        "password",
        r""" (?:-p ?["']?|(?:-u|--user)[ =]?["']?[\w.@-]{1,64}:)([^\s"'`]{6,128})""",
        _in_command,
    ),
    Rule("password", r"""://[^\s:/?#"<>\xe1]{0,128}:([^\s/?#"<>`,\\\xe1]{1,1000}@)""", _in_url),
    Rule("token", r"://([A-Za-z0-9_-]{20,256})(?::x-oauth-basic|:)?@", _named_token),
    Rule("password", rf"{_PASSWORD_IS}(\S[^\r\n\t]{{5,127}})", _named_password, retry=True),
    Rule("password", rf"{_PASSWORD_IS}({_BASE64}{{127,}}=*)", _named_token),
)


def finders(guardrail: Guardrail) -> Sequence[Finder]:
    wanted = guardrail.active_categories()
    return [finder for finder in _FINDERS if finder.category in wanted]
