"""Secrets in files and environment variables. No message from here contains a secret's value."""

import os
import re
from pathlib import Path

from fairgate.infra.config.schema import KIB, SecretRef
from fairgate.infra.config.text import Unreadable, decode_text, read_regular

MAX_SECRET_BYTES = 64 * KIB


class SecretError(Exception):
    """A secret cannot be read or made."""


def read_local(ref: SecretRef) -> bytes:
    """The bytes of a secret in a file or an environment variable. Raises SecretError."""
    if ref.kind == "file":
        try:
            return read_regular(Path(ref.target), MAX_SECRET_BYTES)
        except Unreadable as error:
            raise SecretError(f"cannot read {describe(ref)}: {error}") from None
    if ref.target not in os.environ:
        raise SecretError(f"{describe(ref)} is not set")
    return bounded(os.fsencode(os.environ[ref.target]), ref)


def bounded(data: bytes, ref: SecretRef) -> bytes:
    """Returns `data`, or raises SecretError if it is too large for a secret."""
    if len(data) > MAX_SECRET_BYTES:
        raise SecretError(f"{describe(ref)} is larger than {MAX_SECRET_BYTES // KIB} KiB")
    return data


def describe(ref: SecretRef) -> str:
    """Names a reference in a message.

    People paste the secret itself where its reference belongs, so an odd one is not shown.
    """
    if ref.kind == "vault":
        return f"vault:{ref.target}"
    if ref.kind == "env":
        is_name = ref.target.isupper() or ref.target in os.environ
        return f"environment variable {ref.target}" if is_name else "the environment variable"
    if os.path.lexists(ref.target) or re.search(r"\.[a-z]{2,8}$", ref.target):
        return ref.target
    folder = next(filter(os.path.isdir, Path(ref.target).parents), "/")
    return f"the file named under {folder} (give a path, not the secret itself)"


def require_text(data: bytes, ref: SecretRef) -> str:
    """The secret as trimmed text. Raises SecretError if it is binary or empty."""
    text = as_text(data)
    if text is None:
        raise SecretError(f"{describe(ref)} is not text; save it as UTF-8")
    if not text:
        raise SecretError(f"{describe(ref)} is empty")
    return text


def as_text(data: bytes) -> str | None:
    """The secret as trimmed text, or None if it is binary."""
    try:
        text = decode_text(data).replace("\r\n", "\n")
    except UnicodeDecodeError:
        return None
    # Random bytes can decode by chance, above all as UTF-16.
    if not all(char.isprintable() or char.isspace() for char in text):
        return None
    return text.strip()
