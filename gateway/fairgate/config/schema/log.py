"""Settings of the process's own log."""

from typing import Literal

from fairgate.config.schema.base import Block


class Log(Block, frozen=True, kw_only=True):
    format: Literal["text", "json"] = "text"
    level: Literal["debug", "info", "warning", "error"] = "info"
    access: bool = False
