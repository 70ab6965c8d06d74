"""File versions, checksums, and renames that survive a power cut."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    """A file's size and version. Two nodes that see the same stamp are looking at one file."""

    size: int
    modified: int
    inode: int

    @staticmethod
    def of(path: Path) -> "Stamp":
        status = path.stat()
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ino)


def stamp_of(path: Path) -> Stamp | None:
    """None unless this process can read such a file."""
    return Stamp.of(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def publish(draft: Path, path: Path) -> None:
    """Give a finished file or folder its name, durably."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
