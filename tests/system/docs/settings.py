"""Writes the "Settings" section of docs/configuration.md from the configuration's schema.

Run `python -m tests.system.docs.settings` after changing a setting.
"""

import inspect
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from msgspec import Meta

from fairgate.infra.config.diagnostics import either
from fairgate.infra.config.fields import Field, fields_of, unwrap
from fairgate.infra.config.schema import (
    KIB,
    MIB,
    Address,
    BaseUrl,
    Block,
    Cidr,
    Config,
    Seconds,
    SecretRef,
    Url,
)
from fairgate.infra.config.values import format_duration

PAGE = Path(__file__).parents[3] / "docs" / "configuration.md"

_NOTICE = "<!-- Generated from the schema by `python -m tests.system.docs.settings`. -->"
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "amount",
    Seconds: "duration",
    BaseUrl: "base URL",
    Url: "URL",
    Cidr: "network",
    Address: "address",
    Path: "path",
    SecretRef: "secret",
}
_BOUND_NAMES = {"ge": "at least", "gt": "over", "le": "at most", "lt": "under"}


def with_current_settings(page: str) -> str:
    section = "\n\n".join(["## Settings", _NOTICE, *_block(Config, (), None)]) + "\n\n"
    return re.sub(r"(?ms)^## Settings\n.*?(?=^## )", lambda _: section, page)


def heading(path: tuple[str, ...]) -> str:
    return " in ".join(f"`{key}`" for key in reversed(path)) or "Top level"


def description(field: Field) -> str:
    """A setting's meaning. For a block, the field's description overrides the docstring."""
    texts = [meta.description for meta in unwrap(field.annotation)[1] if meta.description]
    if texts:
        return texts[-1]
    return inspect.cleandoc(field.block.__doc__ or "") if field.block else ""


def _block(block: type[Block], path: tuple[str, ...], holder: Field | None) -> Iterator[str]:
    """The paragraphs of one block, then those of the blocks inside it, by name."""
    fields = fields_of(block, holder is not None and holder.labelled).values()
    yield f"### {heading(path)}"
    yield inspect.getdoc(block) if holder is None else _form(holder) + description(holder)
    if rows := [_row(field) for field in fields if field.block is None]:
        yield "\n".join(["| Setting | Default | Takes | Meaning |", "|---|---|---|---|", *rows])
    for field in sorted(fields, key=lambda field: field.key):
        if field.block is not None:
            yield from _block(field.block, (*path, field.key), field)


def _form(field: Field) -> str:
    label = ' "NAME"' if field.labelled else ""
    return f"`{field.key}{label} {{ }}`, repeatable. " if field.repeated else ""


def _row(field: Field) -> str:
    takes = _takes(field.key, field.annotation)
    cells = (f"`{field.key}`", _default(field), takes, description(field).removesuffix("."))
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _default(field: Field) -> str:
    """As it would be written in a file."""
    value = field.default
    if field.required:
        return "required"
    if value is None:
        return "none"
    if unwrap(field.annotation)[0] is Seconds:
        return f"`{format_duration(value)}`"
    if field.key.endswith("_bytes"):
        return f"`{_size(value, ('', ' * 1024', ' * 1024 * 1024')).removeprefix('1 * ')}`"
    if isinstance(value, Decimal):
        return f"`{value}`"
    if isinstance(value, Address):
        value = f"{value.host}:{value.port}"
    return f"`{json.dumps(value, default=str)}`"


def _takes(key: str, annotation: Any) -> str:
    """The type and its bounds."""
    kind, constraints = unwrap(annotation)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return either([f'`"{choice}"`' for choice in arguments])
    if origin is tuple:
        return f"list: {_takes(key, arguments[0])}"
    if origin is dict:
        return f"object: {_takes(key, arguments[1])}"
    bounds = [text for meta in constraints for text in _bounds(key, kind, meta)]
    return ", ".join([_TYPE_NAMES[kind], *bounds])


def _bounds(key: str, kind: Any, meta: Meta) -> list[str]:
    def show(bound: float) -> str:
        if kind is Seconds:
            return format_duration(bound).strip('"')
        if key.endswith("_bytes"):
            return _size(int(bound), ("", " KiB", " MiB"))
        return f"{bound:,}" if bound < 10**9 else re.sub(r"1e\+0?", "10^", f"{bound:g}")

    if meta.ge is not None and meta.le is not None:
        return [f"{show(meta.ge)} to {show(meta.le)}"]
    bounds = {words: getattr(meta, name) for name, words in _BOUND_NAMES.items()}
    return [f"{words} {show(bound)}" for words, bound in bounds.items() if bound is not None]


def _size(size: int, units: tuple[str, str, str]) -> str:
    """In the largest of bytes, KiB and MiB that divides it."""
    factor, unit = max(
        (factor, unit)
        for factor, unit in zip((1, KIB, MIB), units, strict=True)
        if size % factor == 0
    )
    return f"{size // factor}{unit}"


if __name__ == "__main__":
    PAGE.write_text(with_current_settings(PAGE.read_text("utf-8")), "utf-8")
