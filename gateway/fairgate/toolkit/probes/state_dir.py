"""Checks that `state_dir` is on a file system whose locks and shared memory can be relied on."""

import os
import re
from pathlib import Path

from fairgate.infra.config.schema import Config
from fairgate.toolkit.probes.findings import Finding

MOUNTS = Path("/proc/self/mounts")

_NETWORKED = re.compile(
    r"nfs4?|cifs|smb3?|smbfs|9p|afs|ceph|coda|davfs|virtiofs|vboxsf|gfs2|ocfs2"
    r"|beegfs|gpfs|lustre|panfs|pvfs2|wekafs"
    r"|fuse\.(.*(ceph|gluster|sshfs|s3|gcs|blobfuse|juicefs|rclone|daos|quobyte|mfs|seaweed).*)"
)
_FIX = "Put state_dir on a local disk or a block volume, one for each machine."


def check_state_dir(config: Config) -> Finding:
    folder = config.state_dir
    try:
        kind = _file_system(Path(os.path.realpath(folder)), os.fsdecode(MOUNTS.read_bytes()))
    except OSError:
        kind = None
    if kind is None:
        return Finding("state_dir", "unknown", f"the system does not say what holds {folder}")
    if not _NETWORKED.fullmatch(kind):
        return Finding("state_dir", "ok", f"{folder} is on {kind}")
    where = f"{folder} is on a network file system ({kind})"
    if config.store.kind == "sqlite":
        return Finding("state_dir", "failed", f"{where}, where SQLite can be corrupted", _FIX)
    risk = "the journal and the spool rely on its locks, and stall when it does"
    return Finding("state_dir", "warning", f"{where}; {risk}", _FIX)


def _file_system(folder: Path, mounts: str) -> str | None:
    """The type of the deepest mount above the folder. Among equals, the last hides the rest."""
    depth, found = 0, None
    for line in mounts.split("\n"):
        if len(fields := line.split(" ")) > 2:
            point = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), fields[1]))
            if folder.is_relative_to(point) and len(point.parts) >= depth:
                depth, found = len(point.parts), fields[2]
    return found
