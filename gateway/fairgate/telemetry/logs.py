"""The process's log, on standard error."""

import logging


def configure_logging(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("fairgate").setLevel(level)
    # Sanic warns of things that clients do, and that they are already told about.
    logging.getLogger("sanic").setLevel(logging.ERROR)
