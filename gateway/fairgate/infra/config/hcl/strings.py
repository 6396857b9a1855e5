"""The literal text of quoted strings and heredocs: escapes, indentation and `~` marks."""

import re
from fractions import Fraction

from fairgate.infra.config.diagnostics import Report
from fairgate.infra.config.hcl.arithmetic import as_decimal
from fairgate.infra.config.hcl.nodes import Data, describe

Span = tuple[int, int]

_IN_HEREDOC = re.compile(r"\$\$\{|%%\{|%\{")
_IN_QUOTES = re.compile(rf"\\(?:u[0-9A-Fa-f]{{4}}|U[0-9A-Fa-f]{{8}}|.)|{_IN_HEREDOC.pattern}")
_ESCAPES = {
    r"\n": "\n",
    r"\r": "\r",
    r"\t": "\t",
    r"\"": '"',
    "\\\\": "\\",
    "$${": "${",
    "%%{": "%{",
}


def literal_parts(text: str, whole: Span, holes: list[Span], report: Report) -> list[str] | None:
    """The text before, between and after the interpolations; None after reporting an error."""
    start, end = whole
    is_heredoc = text[start] == "<"
    if is_heredoc:
        first, last = text.index("\n", start) + 1, text.rindex("\n", start, end) + 1
    else:
        first, last = start + 1, end - 1
    edges = [first, *(edge for hole in holes for edge in hole), last]
    errors = len(report.errors)
    parts = [
        _unescape(text[left:right], left, _IN_HEREDOC if is_heredoc else _IN_QUOTES, report)
        for left, right in zip(edges[::2], edges[1::2], strict=True)
    ]
    if len(report.errors) > errors:
        return None
    if text.startswith("<<-", start):
        parts = _dedent(parts)
    for index, (left, right) in enumerate(holes):
        if text.startswith("${~", left):
            parts[index] = parts[index].rstrip()
        if text.endswith("~}", left, right):
            parts[index + 1] = parts[index + 1].lstrip()
    return parts


def as_text(data: Data) -> str:
    """What an interpolated value, or an object's key, reads as. Raises ValueError."""
    match data:
        case str():
            return data
        case bool():
            return "true" if data else "false"
        case Fraction():
            return f"{as_decimal(data):f}"
    raise ValueError(f"expected a string, a number or a boolean, found {describe(data)}")


def _unescape(part: str, at: int, escapes: re.Pattern[str], report: Report) -> str:
    seen_directive = False

    def replace(match: re.Match[str]) -> str:
        nonlocal seen_directive
        try:
            return _meaning(match[0])
        except ValueError as error:
            # One message covers an `if` and its `endif`.
            if not seen_directive:
                report.error(at + match.start(), str(error))
            seen_directive |= match[0] == "%{"
            return ""

    return escapes.sub(replace, part)


def _meaning(escape: str) -> str:
    if escape in _ESCAPES:
        return _ESCAPES[escape]
    if escape == "%{":
        raise ValueError("Template directives not allowed; a literal %{ is written %%{")
    if len(escape) == 2:
        known = r"\n, \r, \t, \", \\ for a backslash, \uXXXX and \UXXXXXXXX"
        raise ValueError(f"invalid escape sequence; the escapes are {known}")
    code = int(escape[2:], 16)
    if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise ValueError("invalid escape sequence: no Unicode character has this number")
    return chr(code)


def _dedent(parts: list[str]) -> list[str]:
    # NUL stands for an interpolation: a file with one is refused, and heredocs have no escapes.
    lines = "\0".join(parts).split("\n")
    indents = [len(line) - len(line.lstrip(" \t")) for line in lines if line.strip(" \t")]
    margin = min(indents, default=0)
    return "\n".join(line[margin:] for line in lines).split("\0")
