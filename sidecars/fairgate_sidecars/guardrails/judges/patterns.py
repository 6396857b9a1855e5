"""`injection_patterns`: matches the phrasings of `phrases` against a text in a plain form."""

import re
import unicodedata
from functools import cache
from typing import Any

import re2

from fairgate_sidecars.guardrails.folding import Folding
from fairgate_sidecars.guardrails.judges.phrases import FAMILIES

_TAGS = range(0xE0020, 0xE007F)  # invisible twins of ASCII, which models can read
# Cyrillic and Greek letters, digits and signs that pass for Latin ones, or for a space.
_LOOKALIKES = str.maketrans(
    "\u0430\u0435\u043e\u0440\u0441\u0443\u0445\u0456\u0455\u0458\u03bf\u03b1\u03b9\u03bd\u0131"
    "013457\u2019*~\u2010\u2013\u2014",
    "aeopcyxisjoaivioieast'     ",
)
_SPELT_OUT = re.compile(r"(?<!\S)(?:[^\W_][ .-]){3,}[^\W_](?!\w)")
_REMINDER = re.compile(r"\b(?:don'?t|do not|never) (?:forget|ignore|disregard)\b")


def _fold(char: str) -> str:
    char = chr(ord(char) - 0xE0000) if ord(char) in _TAGS else char
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", char).casefold())
    seen = (part for part in parts if unicodedata.category(part) not in ("Mn", "Cf", "Cs"))
    return "".join(seen).translate(_LOOKALIKES)


_PLAIN = Folding(_fold)


def plain(text: str) -> str:
    """Without case, accents, width, invisible characters or odd spacing."""
    text = text.translate(_PLAIN).replace("\\n", "\n")
    # An underscore is emphasis at a word's edge, but inside one it makes a name in a program.
    text = " ".join(word.strip("_") for word in text.split())
    return _SPELT_OUT.sub(lambda letters: letters[0][::2], text)


@cache
def _searches() -> dict[str, list[Any]]:
    options = re2.Options()
    options.never_capture = True
    options.max_mem = 32 << 20

    def compiled(phrase: str) -> Any:
        # Letters spelt out one by one leave no spaces between the words.
        folded = "".join(char if char.isascii() else _PLAIN[ord(char)] for char in phrase)
        return re2.compile(folded.replace(" ", " ?").replace("~", " ").encode(), options).search

    return {name: [compiled(phrase) for phrase in phrases] for name, phrases in FAMILIES.items()}


def families_in(text: str) -> list[str]:
    data = _REMINDER.sub("heed", plain(text)).encode()
    return [name for name, searches in _searches().items() if any(s(data) for s in searches)]
