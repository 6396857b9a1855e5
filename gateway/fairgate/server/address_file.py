"""Notes a running gateway's admin address in its state folder, where admin commands find it.

Each process locks a file of its own. The system drops the lock however the process ends, so a
file without one is stale: its port may be anybody's by now.
"""

import fcntl
import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import msgspec

from fairgate.infra.config.text import Unreadable, read_regular, reason

_NOTES = "gateway-*.json"
_MAX_BYTES = 65_536


class AddressFile(msgspec.Struct):
    """The file's content."""

    url: str
    machine: str  # a state folder can be shared, and 127.0.0.1 is not
    config: str | None


@contextmanager
def noted(state_dir: Path, url: str, config: Path | None) -> Iterator[None]:
    """Keeps the address file for as long as the block lasts."""
    note = AddressFile(url.lower(), socket.gethostname(), _identity(config))
    path = state_dir / _NOTES.replace("*", token_hex(8))
    with ExitStack() as stack:
        try:
            state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            for old, _ in _notes(state_dir, locked=False):
                old.unlink(missing_ok=True)
            file = stack.enter_context(path.open("xb", buffering=0))
            stack.callback(_remove, path)
            # Locked before it is written: an empty note is neither trusted nor cleared away.
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(msgspec.json.encode(note))
        except OSError as error:
            logging.getLogger("fairgate").warning(
                "cannot note the address in %s for admin commands: %s", state_dir, reason(error)
            )
        yield


def running_url(state_dir: Path, config: Path | None) -> str | None:
    """Returns the URL of a gateway that runs from this folder, and from `config` if it is given."""
    notes = (note for _, note in _notes(state_dir, locked=True))
    urls = (note.url for note in notes if config is None or note.config == _identity(config))
    return next(urls, None)


def _identity(config: Path | None) -> str | None:
    # As a URI, since a path need not be UTF-8. Its last link stays, as a reload may repoint it.
    return (config.parent.resolve() / config.name).as_uri() if config else None


def _notes(state_dir: Path, *, locked: bool) -> Iterator[tuple[Path, AddressFile]]:
    for path in sorted(state_dir.glob(_NOTES)):
        with suppress(OSError, Unreadable, msgspec.DecodeError, UnicodeDecodeError):
            note = msgspec.json.decode(read_regular(path, _MAX_BYTES), type=AddressFile)
            if note.machine == socket.gethostname() and _is_locked(path) == locked:
                yield path, note


def _is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
