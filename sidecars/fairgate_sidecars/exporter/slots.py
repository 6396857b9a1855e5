"""The numbered folders under `state_dir/spool`. Each belongs to the process that has locked it."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from fairgate.objects.files import DRAFT_PREFIX, make_folder, sync_folder

log = logging.getLogger("fairgate")


@contextmanager
def own_slot(root: Path, instance: int) -> Iterator[Path]:
    """The instance's folder, or the next free one if another process has that."""
    root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for number in count(instance):
        slot = root / str(number)
        make_folder(slot)
        with _locked(slot) as mine:
            if mine:
                yield slot
                return


def adopt_orphans(slot: Path, export: str) -> list[Path]:
    """Moves here what ended processes have left for the export, and returns the new paths."""
    adopted = []
    for folder in slot.parent.glob(f"*/{export}"):
        if folder.parent == slot or not any(folder.glob("*.object")):
            continue
        with _locked(folder.parent) as orphaned:
            if orphaned:
                files = list(folder.glob("*.object"))
                adopted += [file.rename(slot / export / file.name) for file in files]
                sync_folder(slot / export)
                sync_folder(folder)
    if adopted:
        log.info('export "%s": took over %d objects of an ended exporter', export, len(adopted))
    return adopted


@contextmanager
def _locked(slot: Path) -> Iterator[bool]:
    with (slot / ".lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            mine = False
        else:
            mine = True
            for draft in slot.glob(f"*/{DRAFT_PREFIX}*"):
                draft.unlink()
        yield mine
