"""Reading and making secrets. No message from here contains a secret's value."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from secrets import token_urlsafe

from fairgate.infra.config import vault
from fairgate.infra.config.local_secrets import (
    MAX_SECRET_BYTES,
    SecretError,
    as_text,
    bounded,
    describe,
    read_local,
    require_text,
)
from fairgate.infra.config.schema import SecretRef
from fairgate.infra.config.text import reason

__all__ = [
    "MAX_SECRET_BYTES",
    "SecretError",
    "ensure_secret_file",
    "forget_cached_secrets",
    "made_secret",
    "random_secret",
    "read_secret",
    "read_secret_bytes",
]


def read_secret(ref: SecretRef) -> str:
    """The secret as text, without a byte order mark or the white space around it.

    Any thread may call this. It blocks while Vault is asked, which an event loop must not.
    """
    return require_text(_read(ref), ref)


def read_secret_bytes(ref: SecretRef) -> bytes:
    """Key material. Text is trimmed like any secret; of a binary file, every byte counts."""
    data = _read(ref)
    text = as_text(data)
    # One random key in 128 has a zero in its first two bytes, and may then pass for UTF-16.
    key = data if text is None or (0 in data[:2] and not text.isascii()) else text.encode()
    if not key:
        raise SecretError(f"{describe(ref)} is empty")
    return key


def forget_cached_secrets() -> None:
    """Make the next reads ask Vault. Files and variables are never cached."""
    vault.forget_fields()


def random_secret() -> str:
    return token_urlsafe(32)


def ensure_secret_file(path: Path, make: Callable[[], str] = random_secret) -> bool:
    """Create the file, for its owner alone, unless it exists. True if this call made it."""
    try:
        if os.path.lexists(path):
            return False
        _make_private_folders(path.parent)
        return _publish(path, f"{make()}\n".encode())
    except OSError as error:
        raise SecretError(f"cannot create {path}: {reason(error)}") from None


def made_secret(path: Path) -> SecretRef:
    """Makes a secret in that file unless there is one, and returns a reference to it."""
    ensure_secret_file(path)
    return SecretRef("file", str(path))


def _read(ref: SecretRef) -> bytes:
    if ref.kind != "vault":
        return read_local(ref)
    if ref.vault is None:
        raise SecretError(f"cannot read {describe(ref)} without a vault block")
    field = vault.parse_reference(f"vault:{ref.target}")
    return bounded(vault.read_field(ref.vault, field).encode(), ref)


def _make_private_folders(folder: Path) -> None:
    # mkdir(parents=True) would give the mode to the last folder only.
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(mode=0o700, exist_ok=True)


def _publish(path: Path, data: bytes) -> bool:
    # A link shows the whole file at once and, unlike a rename, fails if another process won.
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.") as draft:
        draft.write(data)
        draft.flush()
        os.fsync(draft.fileno())
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return False
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
    return True
