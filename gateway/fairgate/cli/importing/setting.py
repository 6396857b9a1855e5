"""A place in the imported file. Whatever no reader takes is reported, so nothing is lost unseen."""

import os
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from fairgate.config.diagnostics import quote

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_VARIABLE = re.compile(rf"os\.environ/({_NAME})|\$\{{({_NAME})\}}")
_NUMBER = re.compile(r"\+?([0-9]{1,16}(\.[0-9]{0,24})?|\.[0-9]{1,24})([eE][+-]?[0-9]{1,2})?")
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)


class Setting:
    """Each reader gives None for a setting that is absent, or that it refuses with a reason."""

    def __init__(self, value: Any, path: str = "", root: "Setting | None" = None) -> None:
        self.value = value
        self.path = path
        self._root = root or self
        self._parts: dict[Any, Setting] = {}
        self._taken = False
        self._reason: str | None = None
        self._remarks: list[str] = []

    def __bool__(self) -> bool:
        return self.value not in (None, "", [], {})

    def __getitem__(self, key: Any) -> "Setting":
        if key not in self._parts:
            value = self.value.get(key) if isinstance(self.value, dict) else None
            name = key if re.fullmatch(r"[\w-]{1,80}", str(key)) else quote(str(key))
            self._parts[key] = Setting(value, f"{self.path}.{name}".lstrip("."), self._root)
        return self._parts[key]

    def members(self) -> "dict[str, Setting]":
        return {str(key): self[key] for key in self.value} if isinstance(self.value, dict) else {}

    def items(self) -> "list[Setting]":
        """A single value counts as a list of one."""
        if not isinstance(self.value, list):
            return [self] if self else []
        for index, value in enumerate(self.value):
            self._parts.setdefault(index, Setting(value, f"{self.path}[{index}]", self._root))
        return [self._parts[index] for index in range(len(self.value))]

    def take(self) -> None:
        self._taken = True

    def refuse(self, reason: str) -> None:
        if self and self._reason is None:
            self._reason = reason

    def remark(self, text: str) -> None:
        """It is carried over, with a difference."""
        if text not in self._remarks:
            self._remarks.append(text)

    @property
    def variable(self) -> str | None:
        """The environment variable that the whole value stands for."""
        match = _VARIABLE.fullmatch(self.value.strip()) if isinstance(self.value, str) else None
        return match and (match[1] or match[2])

    def defined(self, variable: str) -> "Setting":
        """Where LiteLLM's file sets a variable itself."""
        return self._root["environment_variables"][variable]

    def lookup(self, variable: str) -> str | None:
        own = self.defined(variable)
        if own and isinstance(own.value, str) and not own.variable:
            own.take()
            return own.value
        return os.environ.get(variable)

    def text(self) -> str | None:
        """Variables are filled in, since HCL has none."""
        if not self:
            return None
        if not isinstance(self.value, str):
            self.refuse("expected a single value")
            return None
        for match in _VARIABLE.finditer(self.value):
            if not self.lookup(name := match[1] or match[2]):
                self.refuse(f"set {name} and import again")
                return None
            self.remark(f"has the value that {name} has now")
        text = _VARIABLE.sub(lambda m: self.lookup(m[1] or m[2]) or "", self.value).strip()
        if not text.isprintable():
            self.refuse("holds a control character")
            return None
        self.take()
        return text or None

    def flag(self) -> bool | None:
        if (text := self.text()) is not None and text.lower() not in _FLAGS:
            self.refuse("expected true or false")
        return _FLAGS.get((text or "").lower())

    def number(self, most: int, least: int = 0) -> Decimal | None:
        if (text := self.text()) is None:
            return None
        text = text.replace("_", "")
        if not _NUMBER.fullmatch(text) or not least <= Decimal(text) <= most:
            self.refuse(f"expected a number from {least} to {most:,}")
            return None
        return round(Decimal(text), 18) if Decimal(text) < 1 else Decimal(text)

    def count(self, most: int, least: int = 0) -> int | None:
        number = self.number(most, least)
        if number is not None and number != int(number):
            self.refuse("expected a whole number")
            return None
        return None if number is None else int(number)

    def duration(self, unit: str = "s", most: int = 10**8) -> str | None:
        number = self.number(most)
        if number is not None and number < Decimal("0.001"):
            self.refuse("Fairgate needs a duration above zero")
            return None
        return None if number is None else f"{number.normalize():f}{unit}"

    def _touched(self) -> bool:
        parts = (part._touched() for part in self._parts.values() if part)
        return self._taken or self._reason is not None or any(parts)

    def left_out(self) -> Iterator[str]:
        if self._reason is not None:
            yield f"{self.path}: {self._reason}"
        elif self and not self._taken:
            if self.path and not self._touched():
                yield f"{self.path}: no counterpart"
                return
            for part in self.items() if isinstance(self.value, list) else self.members().values():
                yield from part.left_out()

    def remarks(self) -> Iterator[str]:
        if self._reason is None:
            yield from (f"{self.path}: {remark}" for remark in self._remarks)
            for part in self._parts.values():
                yield from part.remarks()
