"""A text as the patterns see it: one byte for each code point, so that offsets carry over."""

import unicodedata

from fairgate_sidecars.guardrails.folding import Folding

# What the bytes beyond ASCII stand for, in a pattern's notation.
LETTER = r"\xe0"
UNSPACED = r"\xe1"  # a letter of a script that puts no spaces between words

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR")
_HYPHENS = "\u2010\u2011\u2012\u2013\u2212"


def _fold(char: str) -> str:
    kind = unicodedata.category(char)
    if char.isascii():
        return char
    if "\uff01" <= char <= "\uff5e":
        return unicodedata.normalize("NFKC", char)
    if kind == "Nd":
        return str(unicodedata.digit(char))
    if kind == "Zs":
        return " "
    if char in _HYPHENS:
        return "-"
    if kind[0] in "LM":
        return "\xe1" if unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS) else "\xe0"
    return "\x80"


_FOLDING = Folding(_fold)


def view_of(text: str) -> bytes:
    return (text if text.isascii() else text.translate(_FOLDING)).encode("latin-1")
