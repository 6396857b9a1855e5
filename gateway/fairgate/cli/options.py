"""Command-line values that are written as they are in a configuration file."""

from collections.abc import Callable
from pathlib import Path

import click

from fairgate.config import values
from fairgate.config.schema import SecretRef


class _Parsed(click.ParamType[object]):
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> object:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _local_secret(text: str) -> SecretRef:
    if text.startswith("vault:"):
        raise ValueError("vault: needs a configuration's vault block; use a path or env:NAME")
    return values.parse_secret_ref(text, Path.cwd())


ADDRESS = _Parsed("host:port", values.parse_address)
# People type `gpu01:8000`, and mean plain HTTP.
BASE_URL = _Parsed(
    "url", lambda text: values.parse_base_url(text if "//" in text else f"http://{text}")
)
SECRET_REF = _Parsed("file", _local_secret)
