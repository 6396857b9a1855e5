"""The process's log, on standard error."""

import json
import logging
import re
from datetime import UTC, datetime

from fairgate.infra.config.schema.services import Log
from fairgate.wire.errors import serving_id

# Controls, line separators and marks that reorder text: each could disguise a line.
_UNSAFE = re.compile("[\0-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_handler = logging.StreamHandler()


def configure_logging(settings: Log, process: str = "gateway") -> None:
    """Sets the log's format and levels. Can be called again, to follow a reload."""
    level = logging.getLevelNamesMapping()[settings.level.upper()]
    _handler.setFormatter(_Json(process) if settings.format == "json" else _Text())
    logging.captureWarnings(True)
    logging.getLogger().addHandler(_handler)
    # Never lower for libraries, whose debugging lines quote bodies and credentials.
    logging.getLogger().setLevel(max(level, logging.WARNING))
    logging.getLogger("fairgate").setLevel(level)
    logging.getLogger("fairgate.access").setLevel(
        logging.INFO if settings.access else logging.WARNING
    )
    # Sanic warns of things that clients do, and that they are already told about.
    logging.getLogger("sanic").setLevel(logging.ERROR)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        for name, value in getattr(record, "fields", {}).items():
            text += f" {name}={value}"
        if (request_id := serving_id()) and not text.startswith(request_id):
            text = f"{request_id} {text}"
        # Only a record's first line starts in the first column.
        text = _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text).replace("\n", "\n  ")
        return f"{self.formatTime(record)} {record.levelname} {text}"


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if request_id := serving_id():
            line["request_id"] = request_id
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}), separators=(",", ":"))
