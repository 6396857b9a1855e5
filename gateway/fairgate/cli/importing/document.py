"""A YAML file, read within bounds. No message from here quotes it, since it holds keys."""

import re
from pathlib import Path
from typing import Any

import click
import yaml

from fairgate.config.schema import MIB
from fairgate.config.text import Unreadable, decode_text, read_bounded

MAX_DEPTH = 32
MAX_VALUES = 200_000


class _Loader(yaml.SafeLoader):
    """Measures the document as if its aliases were written out, before anything is built."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # values, height

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        too_deep = _refusal(f"nested deeper than {MAX_DEPTH} levels", event)
        if self._depth >= MAX_DEPTH:
            raise too_deep
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._measure(node)
        elif node not in self._extents:
            raise _refusal("an alias stands inside its own anchor", event)
        values, height = self._extents[node]
        if values > MAX_VALUES:
            raise _refusal(f"more than {MAX_VALUES:,} values, with aliases written out", event)
        if self._depth + height > MAX_DEPTH:
            raise too_deep
        return node

    def _as_written(self, node: Any) -> str:
        return str(self.construct_scalar(node))

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        parts = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            parts = [part for pair in parts for part in pair]
        extents = [self._extents[part] for part in parts]
        return 1 + sum(n for n, _ in extents), 1 + max((h for _, h in extents), default=0)


# Scalars stay as they are written: a model may be named 3.10, and prices must be exact.
for _tag in ("int", "float", "bool", "timestamp", "binary", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader._as_written)


def _refusal(problem: str, event: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)


def read_document(path: Path) -> dict[Any, Any]:
    try:
        text = decode_text(read_bounded(path, MIB))
        # LLMGate's own parser takes a bare star, which YAML reads as an alias.
        text = re.sub(r"(?m)^([ -]*models: +)\*(?=\s|$)", r'\1"*"', text)
        document = yaml.load(text, _Loader)
    except Unreadable as error:
        raise click.ClickException(f"cannot read {path}: {error}") from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f":{mark.line + 1}:{mark.column + 1}" if mark else ""
        problem = re.sub(r""" (['"])(?!<|\\t).{2,}\1""", "", error.problem or "not YAML")
        raise click.ClickException(f"{path}{place}: {problem}") from None
    except (ValueError, OverflowError, yaml.YAMLError):
        message = f"{path} has bytes or characters that YAML does not allow; save it as UTF-8"
        raise click.ClickException(message) from None
    if not isinstance(document, dict):
        raise click.ClickException(f"{path} holds no settings: expected lines like `name: value`")
    return document
