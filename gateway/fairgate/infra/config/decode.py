"""Builds the schema's structs from a parsed file. It knows no setting by name.

Converts an attribute's value to the type of its field.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from msgspec import Meta, structs

from fairgate.infra.config import values
from fairgate.infra.config.diagnostics import Report, did_you_mean, either, quote
from fairgate.infra.config.fields import LABEL, Field, fields_of, unwrap, walk_schema
from fairgate.infra.config.findings import Findings, Origin
from fairgate.infra.config.hcl.arithmetic import as_bool, as_decimal, as_number
from fairgate.infra.config.hcl.nodes import Attribute, Data, Section, Value, describe
from fairgate.infra.config.schema import Address, BaseUrl, Block, Cidr, Seconds, SecretRef, Url
from fairgate.infra.config.values import parse_path


class Converter:
    def __init__(self, folder: Path, report: Report) -> None:
        self._report = report
        self._scalars: dict[Any, Callable[[Data], Any]] = {
            str: _string,
            bool: as_bool,
            int: _integer,
            float: lambda data: float(as_number(data)),
            Decimal: _amount,
            Seconds: _duration,
            BaseUrl: lambda data: values.parse_base_url(_string(data)),
            Url: lambda data: values.parse_url(_string(data)),
            Cidr: lambda data: values.parse_cidr(_string(data)),
            Address: _address,
            Path: lambda data: values.parse_path(_string(data), folder),
            SecretRef: lambda data: values.parse_secret_ref(_string(data), folder),
        }

    def convert(self, key: str, annotation: Any, value: Value) -> Any:
        """The field's value, or None after reporting why there is none."""
        kind, constraints = unwrap(annotation)
        try:
            result = self._convert(key, kind, value.data)
            for constraint in constraints if result is not None else ():
                _check_bounds(
                    result, constraint, values.format_duration if kind is Seconds else str
                )
                _check_shape(result, constraint)
        except ValueError as error:
            self._report.error(value.at, f"{key}: {error}")
            return None
        return result

    def _convert(self, key: str, kind: Any, data: Data) -> Any:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is Literal:
            return self._choice(arguments, data)
        if origin is tuple:
            return self._items(key, arguments[0], data)
        if origin is dict:
            return self._members(key, arguments[1], data)
        if kind not in self._scalars:
            raise TypeError(f"{key} has a type that cannot be written in a file: {kind}")
        return self._scalars[kind](data)

    def _choice(self, choices: tuple[str, ...], data: Data) -> str:
        expected = f"expected {either([quote(choice) for choice in choices])}"
        if not isinstance(data, str):
            raise ValueError(f"{expected}, found {describe(data)}")
        if data in choices:
            return data
        raise ValueError(expected + did_you_mean(self._report.closest(data, choices)))

    def _items(self, key: str, kind: Any, data: Data) -> tuple[Any, ...] | None:
        if not isinstance(data, list):
            raise ValueError(f"expected a list in [ ], found {describe(data)}")
        items = tuple(self.convert(key, kind, item) for item in data)
        return None if None in items else items

    def _members(self, key: str, kind: Any, data: Data) -> dict[str, Any] | None:
        if not isinstance(data, dict):
            raise ValueError(f"expected an object in {{ }}, found {describe(data)}")
        members = {name: self.convert(key, kind, item) for name, item in data.items()}
        return None if None in members.values() else members


def _string(data: Data) -> str:
    # HCL would turn a number into a string, but version 3.10 must not become "3.1".
    if not isinstance(data, str):
        raise ValueError(f"expected a string in double quotes, found {describe(data)}")
    return data


def _integer(data: Data) -> int:
    number = as_number(data)
    if number.denominator != 1:
        raise ValueError("expected a whole number")
    return number.numerator


def _amount(data: Data) -> Decimal:
    number = as_number(data)
    if number < 0:
        raise ValueError("must not be negative")
    return as_decimal(number)


def _duration(data: Data) -> Seconds:
    if isinstance(data, Fraction):
        raise ValueError('a duration is a string with a unit, like "30s"')
    return values.parse_duration(_string(data))


def _address(data: Data) -> Address:
    if isinstance(data, Fraction):
        raise ValueError('an address is a string, like "127.0.0.1:8080" or ":8080"')
    return values.parse_address(_string(data))


def _check_bounds(value: Any, meta: Meta, show: Callable[[float], str]) -> None:
    if meta.ge is not None and meta.le is not None and not meta.ge <= value <= meta.le:
        raise ValueError(f"must be between {show(meta.ge)} and {show(meta.le)}")
    if meta.ge is not None and value < meta.ge:
        raise ValueError(f"must be at least {show(meta.ge)}")
    if meta.le is not None and value > meta.le:
        raise ValueError(f"must be at most {show(meta.le)}")
    if meta.gt is not None and value <= meta.gt:
        raise ValueError(f"must be more than {show(meta.gt)}")
    if meta.lt is not None and value >= meta.lt:
        raise ValueError(f"must be less than {show(meta.lt)}")


def _check_shape(value: Any, meta: Meta) -> None:
    if meta.min_length is not None and len(value) < meta.min_length:
        raise ValueError(f"must have a length of at least {meta.min_length}")
    if meta.max_length is not None and len(value) > meta.max_length:
        raise ValueError(f"must have a length of at most {meta.max_length}")
    if meta.pattern is not None and not re.search(meta.pattern, value):
        raise ValueError(f"must match {meta.pattern}")


B = TypeVar("B", bound=Block)


def decode(schema: type[B], file: Section, folder: Path, findings: Findings) -> B:
    """Always gives a struct, for the checks to run on. It is valid if no error was reported."""
    return _Decoder(schema, folder, findings).block(schema, file, labelled=False)


@dataclass
class _Draft:
    """A block while its body is read."""

    section: Section
    fields: dict[str, Field]
    origin: Origin
    values: dict[str, Any] = field(default_factory=dict)
    children: dict[str, list[Block]] = field(default_factory=dict)
    first_seen: dict[tuple[str, str | None], int] = field(default_factory=dict)

    @property
    def place(self) -> str:
        return _place(self.section.name)

    @cached_property
    def written(self) -> set[str]:
        return {item.name for item in self.section.body}


class _Decoder:
    def __init__(self, schema: type[Block], folder: Path, findings: Findings) -> None:
        self._schema = schema
        self._folder = folder
        self._findings = findings
        self._report = findings.report
        self._converter = Converter(folder, findings.report)

    def block(self, schema: type[B], section: Section, *, labelled: bool) -> B:
        draft = _Draft(section, fields_of(schema, labelled), Origin(section.at))
        self._labels(draft, labelled)
        for item in section.body:
            self._item(draft, item)
        draft.values.update((name, tuple(blocks)) for name, blocks in draft.children.items())
        for each in draft.fields.values():
            if each.name not in draft.values:
                self._absent(draft, each)
        block = schema(**draft.values)
        self._findings.record(block, draft.origin)
        return block

    def _labels(self, draft: _Draft, labelled: bool) -> None:
        key, labels = draft.section.name, draft.section.labels
        if len(labels) > labelled:
            takes = "one label, its name" if labelled else "no label"
            self._report.error(labels[labelled].at, f"the {key} block takes {takes}")
        if not labelled:
            return
        if not labels:
            self._report.error(draft.section.at, f'this block needs a name: {key} "NAME" {{ }}')
        if labels and labels[0].text is not None:
            draft.values[LABEL], draft.origin.positions[LABEL] = labels[0].text, labels[0].at
        else:
            draft.values[LABEL] = ""
            draft.origin.in_doubt.add(LABEL)

    def _item(self, draft: _Draft, item: Attribute | Section) -> None:
        known = draft.fields.get(item.name)
        if known is None:
            self._unknown(draft, item)
        elif isinstance(item, Attribute) and known.block is None:
            self._attribute(draft, known, item)
        elif isinstance(item, Section) and known.block is not None:
            self._child(draft, known, known.block, item)
        else:
            self._report.error(item.at, _right_form(known))
            draft.origin.in_doubt.add(known.name)

    def _attribute(self, draft: _Draft, known: Field, item: Attribute) -> None:
        if self._is_duplicate(draft, item, None):
            draft.origin.in_doubt.add(known.name)
        if item.value is None:
            draft.origin.in_doubt.add(known.name)
            return
        draft.origin.positions[known.name] = item.value.at
        if item.value.data is None:
            return
        value = self._converter.convert(known.key, known.annotation, item.value)
        if value is None:
            draft.origin.in_doubt.add(known.name)
            return
        draft.values[known.name] = value
        if isinstance(item.value.data, list):
            draft.origin.item_positions[known.name] = [each.at for each in item.value.data]

    def _child(self, draft: _Draft, known: Field, schema: type[Block], item: Section) -> None:
        child = self.block(schema, item, labelled=known.labelled)
        label = item.labels[0].text if known.labelled and item.labels else None
        must_be_unique = label is not None or not known.repeated
        if must_be_unique and self._is_duplicate(draft, item, label):
            return
        draft.origin.positions.setdefault(known.name, item.at)
        if known.repeated:
            draft.children.setdefault(known.name, []).append(child)
        else:
            draft.values[known.name] = child

    def _is_duplicate(self, draft: _Draft, item: Attribute | Section, label: str | None) -> bool:
        first = draft.first_seen.setdefault((item.name, label), item.at)
        if first != item.at:
            what = f"{_noun(item)} {quote(item.name)}"
            if label is not None:
                what = f"{item.name} {quote(label)}"
            line = self._report.line(first)
            self._report.error(item.at, f"duplicate {what}; the first is on line {line}")
        return first != item.at

    def _unknown(self, draft: _Draft, item: Attribute | Section) -> None:
        what = f"{_noun(item)} {quote(item.name)} {draft.place}"
        all_homes = _homes(self._schema, blocks_only=False)
        homes = all_homes.get(item.name)
        if isinstance(item, Section):
            homes = _homes(self._schema, blocks_only=True).get(item.name, homes)
        # Where a name fits several settings, the one that must be there is the likeliest.
        closest = partial(self._report.closest, item.name)
        required = (key for key, each in draft.fields.items() if each.required)
        match = closest(draft.fields) or closest(required)
        if match is not None and (draft.fields[match].repeated or match not in draft.written):
            draft.origin.in_doubt.add(draft.fields[match].name)
        if homes:
            message = f"unexpected {what}; it belongs {either(homes)}{did_you_mean(match)}"
        elif match is None and (far := closest(all_homes)):
            message = f"unknown {what}; did you mean {quote(far)} {either(all_homes[far])}?"
        else:
            message = f"unknown {what}{did_you_mean(match)}"
        self._report.error(item.at, message)

    def _absent(self, draft: _Draft, known: Field) -> None:
        draft.values[known.name] = self._anchor(known.default)
        if known.required and known.name not in draft.origin.in_doubt:
            at = draft.origin.positions.get(known.name, draft.section.at)
            self._report.error(at, f"{known.key} is required {draft.place}")
            draft.origin.in_doubt.add(known.name)

    def _anchor(self, default: Any) -> Any:
        """A default with its paths starting at the configuration's folder, like written ones."""
        if isinstance(default, Path):
            return parse_path(str(default), self._folder)
        if isinstance(default, SecretRef) and default.kind == "file":
            return SecretRef("file", str(parse_path(default.target, self._folder)))
        if isinstance(default, Block):
            parts = {name: self._anchor(each) for name, each in structs.asdict(default).items()}
            return structs.replace(default, **parts)
        return default


@cache
def _homes(schema: type[Block], *, blocks_only: bool) -> dict[str, list[str]]:
    """The places where each key may stand. Only a file with an unknown name pays for this walk."""
    homes: dict[str, list[str]] = {}
    for path, each in walk_schema(schema):
        if each.block is not None or not blocks_only:
            homes.setdefault(each.key, []).append(_place(".".join(path)))
    return homes


def _place(block: str) -> str:
    return f"in the {block} block" if block else "at the top level"


def _noun(item: Attribute | Section) -> str:
    return "setting" if isinstance(item, Attribute) else "block"


def _right_form(known: Field) -> str:
    if known.block is None:
        return f"{known.key} is a setting, not a block; write {known.key} = ..."
    label = ' "NAME"' if known.labelled else ""
    return f'{known.key} is a block, so it takes no "="; write {known.key}{label} {{ ... }}'
