"""Reading and making secrets. No message from here contains a secret's value."""

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from secrets import token_urlsafe

from fairgate.config.schema import KIB, SecretRef
from fairgate.config.text import Unreadable, decode_text, read_regular, reason

MAX_SECRET_BYTES = 64 * KIB


class SecretError(Exception):
    """A secret cannot be read or made."""


def read_secret(ref: SecretRef) -> str:
    """The secret as text, without a byte order mark or the white space around it."""
    text = _as_text(_read(ref))
    if text is None:
        raise SecretError(f"{_describe(ref)} is not text; save it as UTF-8")
    if not text:
        raise SecretError(f"{_describe(ref)} is empty")
    return text


def read_secret_bytes(ref: SecretRef) -> bytes:
    """Key material. Text is trimmed like any secret; of a binary file, every byte counts."""
    data = _read(ref)
    text = _as_text(data)
    key = data if text is None else text.encode()
    if not key:
        raise SecretError(f"{_describe(ref)} is empty")
    return key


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


def _describe(ref: SecretRef) -> str:
    """People paste the secret itself where its reference belongs, so an odd one is not shown."""
    if ref.kind == "env":
        is_name = ref.target.isupper() or ref.target in os.environ
        return f"environment variable {ref.target}" if is_name else "the environment variable"
    if os.path.lexists(ref.target) or re.search(r"\.[a-z]{2,8}$", ref.target):
        return ref.target
    folder = next(filter(os.path.isdir, Path(ref.target).parents), "/")
    return f"the file named under {folder} (give a path, not the secret itself)"


def _read(ref: SecretRef) -> bytes:
    if ref.kind == "file":
        try:
            return read_regular(Path(ref.target), MAX_SECRET_BYTES)
        except Unreadable as error:
            raise SecretError(f"cannot read {_describe(ref)}: {error}") from None
    if ref.target not in os.environ:
        raise SecretError(f"{_describe(ref)} is not set")
    data = os.fsencode(os.environ[ref.target])
    if len(data) > MAX_SECRET_BYTES:
        raise SecretError(f"{_describe(ref)} is larger than {MAX_SECRET_BYTES // KIB} KiB")
    return data


def _as_text(data: bytes) -> str | None:
    try:
        text = decode_text(data).replace("\r\n", "\n")
    except UnicodeDecodeError:
        return None
    # Random bytes can decode by chance, above all after two that look like a UTF-16 mark.
    if not all(char.isprintable() or char.isspace() for char in text):
        return None
    return text.strip()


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
