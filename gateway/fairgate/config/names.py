"""The rules for names of organisations, teams, pools, upstreams and models."""

import re

# For use with `fullmatch`. Such a name is safe in a URL path, a metric label and a report.
NAME_PATTERN: re.Pattern[str] = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@+-]{0,127}")
NAME_RULE = "1 to 128 ASCII letters, digits or . _ @ + -, starting with a letter or digit"

MODEL_NAME_RULE = "1 to 256 printable characters"


def is_model_name(text: str) -> bool:
    return len(text) <= 256 and text.isprintable() and bool(text.strip())
