"""The texts that `fairgate guard check` is given."""

import sys
from pathlib import Path

import click
import msgspec
from msgspec import Struct

from fairgate.config.schema import MIB
from fairgate.config.text import Unreadable, decode_text, read_bounded

MAX_BYTES = 64 * MIB

# Presidio's names, where they differ from ours.
_KINDS = {
    "email_address": "email",
    "phone_number": "phone",
    "credit_card": "card",
    "iban_code": "iban",
    "ip_address": "ip",
    "us_ssn": "ssn",
    "gpe": "location",
}


class Label(Struct):
    kind: str
    start: int
    end: int

    @property
    def category(self) -> str:
        kind = self.kind.strip().lower()
        return _KINDS.get(kind, kind)


class Sample(Struct):
    text: str
    spans: list[Label] | None = None
    injection: bool | None = None


def read(text: str | None, file: Path | None) -> Sample:
    if file is not None:
        return Sample(_text_of(file))
    if text is not None:
        return Sample(_decoded(text.encode(errors="surrogateescape"), "TEXT"))
    if sys.stdin.isatty():
        raise click.UsageError("Give a TEXT, --file or --labelled, or pipe a text in.")
    data = sys.stdin.buffer.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise click.ClickException(f"standard input is larger than {MAX_BYTES // MIB} MiB")
    return Sample(_decoded(data, "standard input"))


def read_labelled(path: Path) -> list[Sample]:
    samples = []
    # Not str.splitlines: a JSON string may hold U+2028 as it is.
    for number, line in enumerate(_text_of(path).encode().splitlines(), 1):
        if line.strip():
            try:
                samples.append(_sample(line))
            except (ValueError, RecursionError) as error:
                raise click.ClickException(f"{path}:{number}: {error}") from None
    if not samples:
        raise click.ClickException(f"{path} holds no texts")
    return samples


def _sample(line: bytes) -> Sample:
    sample = msgspec.json.decode(line, type=Sample, strict=False)
    if sample.spans is None and sample.injection is None:
        raise ValueError('a line needs "spans" or "injection" beside its "text"')
    if not all(0 <= span.start < span.end <= len(sample.text) for span in sample.spans or ()):
        raise ValueError("a span is empty or lies outside the text")
    return sample


def _text_of(path: Path) -> str:
    try:
        return _decoded(read_bounded(path, MAX_BYTES), str(path))
    except Unreadable as error:
        raise click.ClickException(f"cannot read {path}: {error}") from None


def _decoded(data: bytes, source: str) -> str:
    try:
        text = decode_text(data)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise click.ClickException(f"{source} is not UTF-8 text; save it as UTF-8")
    return text
