"""A checked configuration as JSON, for a child process."""

from pathlib import Path

import msgspec

from fairgate.infra.config.schema import Config


def config_to_json(config: Config) -> bytes:
    return msgspec.json.encode(config, enc_hook=str)


def config_from_json(data: bytes) -> Config:
    return msgspec.json.decode(data, type=Config, dec_hook=lambda _, text: Path(text))
