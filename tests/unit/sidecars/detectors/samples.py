"""Texts for the finders. Secrets are made of pieces, so that scanners pass over this file."""

import random
import string

from fairgate.infra.config.schema.guardrails import Guardrail
from fairgate.wire.contracts.guardrails import CONTEXT_CHARS, Text
from fairgate_sidecars.guardrails.finders import find

SECRETS = Guardrail(name="secrets", type="hide_secrets")
PII = Guardrail(name="pii", type="pii")
BASE62 = string.ascii_letters + string.digits


def noise(size, alphabet=BASE62):
    return "".join(random.Random(size).choices(alphabet, k=size))


def armour(edge, kind="RSA "):
    return f"-----{edge} {kind}PRIVATE " + "KEY-----"


HEX = "0123456789abcdef"
GITHUB = "ghp" + "_" + noise(36)
JWT = "ey" + f"J{noise(30)}.ey" + f"J{noise(60)}.{noise(43)}"
KEY_LINES = [armour("BEGIN"), noise(64), noise(63) + "/", noise(10) + "==", armour("END")]
PEM = "\n".join(KEY_LINES)
TOKENS = [
    GITHUB,
    JWT,
    *(
        prefix + joint + body
        for prefix, joint, body in [
            ("fg", "-", noise(43)),
            ("fga", "-", noise(20) + "-_" + noise(21)),
            ("github", "_pat_", noise(22) + "_" + noise(59)),
            ("glpat", "-", noise(20)),
            ("sk", "-ant-api03-", noise(93) + "AA"),
            ("sk", "-proj-", noise(120)),
            ("sk", "-", noise(48)),
            ("sk", "_live_", noise(24)),
            ("xoxb", "-", "1234567890-1234567890123-" + noise(24)),
            ("AK", "IA", noise(16, string.ascii_uppercase + "234567")),
            ("AI", "za", noise(35)),
            ("ya29", ".", noise(90)),
            ("hf", "_", noise(34, string.ascii_letters)),
            ("npm", "_", noise(36)),
            ("pypi", "-AgEIcHlwaS5vcmc", noise(70)),
            ("hvs", ".", noise(90)),
            ("SG", ".", noise(22) + "." + noise(43)),
            ("dop", "_v1_", noise(64, HEX)),
            ("dapi", "", noise(32, HEX)),
            ("gsk", "_", noise(52)),
            ("123456789", ":AA", noise(33)),
            ("MT", "A", f"{noise(23)}.{noise(6)}.{noise(38)}"),
            ("1/", "/0", noise(90)),
            ("pat", noise(14) + ".", noise(64, HEX)),
            ("sk", "_", noise(48, HEX)),
            ("AK", "Cp", noise(69)),
            ("LT", "AI", noise(20)),
            (noise(32, HEX), "-us", "14"),
        ]
    ),
]


def masked(text, *guardrails):
    for span in reversed(find(guardrails, Text(text)).spans):
        text = f"{text[: span.start]}[{span.category.upper()}]{text[span.end :]}"
    return text


def streamed(text, cuts, *guardrails):
    """The spans that a stream cut there is given, and how far it lagged at each cut."""
    spans, lags, settled = [], [], 0
    for cut in [*sorted(cuts), None]:
        base = max(0, settled - CONTEXT_CHARS)
        found = find(guardrails, Text(text[base:cut], settled - base, growing=cut is not None))
        assert all(
            settled <= base + s.start < base + s.end <= base + found.settled for s in found.spans
        )
        spans += [(s.guardrail, s.category, base + s.start, base + s.end) for s in found.spans]
        settled = base + found.settled
        lags.append(len(text[:cut]) - settled)
    return spans, lags


def whole(text, *guardrails):
    return [(s.guardrail, s.category, s.start, s.end) for s in find(guardrails, Text(text)).spans]
