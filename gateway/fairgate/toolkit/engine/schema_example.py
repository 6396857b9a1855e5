"""Builds a small value that satisfies a JSON schema, for tool arguments and structured answers.

It follows types, enums, references, unions, and bounds on numbers and lengths. It does not
follow patterns or formats.
"""

import math
from typing import Any

_MAX_DEPTH = 16
_MAX_VALUES = 2000
_MAX_STRING = 1000


def example(schema: object) -> object:
    return _Builder(schema).value(schema, 0)


class _Builder:
    def __init__(self, root: object) -> None:
        self._root = root
        self._left = _MAX_VALUES  # a schema that refers to itself can ask for no end of them

    def value(self, schema: object, depth: int) -> object:
        self._left -= 1
        if not isinstance(schema, dict) or depth > _MAX_DEPTH or self._left < 0:
            return None
        if "const" in schema:
            return schema["const"]
        if choices := _member(schema, "enum", list):
            return choices[0]
        if reference := _member(schema, "$ref", str):
            return self.value(self._resolve(reference), depth + 1)
        if options := _member(schema, "anyOf", list) or _member(schema, "oneOf", list):
            # Null ends a recursive type, so it is preferred below the top levels.
            if depth > 3 and {"type": "null"} in options:
                return None
            return self.value(options[0], depth + 1)
        if parts := _member(schema, "allOf", list):
            return self._merge([self.value(part, depth + 1) for part in parts])
        return self._typed(schema, depth)

    def _typed(self, schema: dict[str, Any], depth: int) -> object:
        match schema.get("type", "object"):
            case [first, *_]:
                return self.value(schema | {"type": first}, depth + 1)
            case "object":
                properties = _member(schema, "properties", dict)
                names = _member(schema, "required", list) if "required" in schema else properties
                return {
                    str(name): self.value(properties.get(str(name)), depth + 1) for name in names
                }
            case "array":
                size = min(_size(schema, "minItems", 0), self._left)
                items = _member(schema, "prefixItems", list) or [schema.get("items")] * size
                return [self.value(item, depth + 1) for item in items]
            case "string":
                text = "simulated".ljust(min(_size(schema, "minLength", 0), _MAX_STRING), ".")
                return text[: _size(schema, "maxLength", len(text))]
            case "integer":
                return math.floor(_number(schema))
            case "number":
                return _number(schema)
            case "boolean":
                return True
        return None

    def _resolve(self, reference: str) -> object:
        target = self._root
        for name in reference.split("/")[1:]:
            target = target.get(name) if isinstance(target, dict) else None
        return target

    @staticmethod
    def _merge(values: list[object]) -> object:
        objects = [each for each in values if isinstance(each, dict)]
        return {k: v for each in objects for k, v in each.items()} if objects else values[0]


def _member(schema: dict[str, Any], name: str, kind: type) -> Any:
    """A keyword's value, or an empty one if the schema lacks it or has it wrong."""
    value = schema.get(name)
    return value if isinstance(value, kind) else kind()


def _size(schema: dict[str, Any], name: str, default: int) -> int:
    value = schema.get(name)
    return value if isinstance(value, int) and value >= 0 else default


def _number(schema: dict[str, Any]) -> float:
    bounds = {name: value for name, value in schema.items() if isinstance(value, int | float)}
    low = bounds.get("minimum", bounds.get("exclusiveMinimum", -math.inf))
    high = bounds.get("maximum", bounds.get("exclusiveMaximum", math.inf))
    if low < 1 < high:
        return 1
    if low == -math.inf:
        return high - 1
    return low + 1 if high == math.inf else (low + high) / 2
