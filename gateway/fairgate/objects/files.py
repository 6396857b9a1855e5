"""Files that appear whole or not at all, and outlast a power cut. All of this blocks."""

import os
from pathlib import Path
from secrets import token_hex

DRAFT_PREFIX = ".draft-"


def publish(path: Path, *pieces: bytes, mode: int) -> bool:
    """False if the file exists, which then stays as it is."""
    make_folder(path.parent)
    draft = path.with_name(DRAFT_PREFIX + token_hex(8))
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(draft, path)  # unlike a rename, it fails if another writer won
        except FileExistsError:
            return False
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)
    return True


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode=0o750, exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
