"""File versions, checksums, and renames that survive a power cut."""

import errno
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from workers.errors import SourceChanged

Checksums = Callable[[list[Path]], list[str]]  # gives the SHA-256 of each file
READ_TOGETHER = 8  # files that one process hashes at the same time
# How file systems without fsync answer. Others, such as EIO, mean that data was lost.
_NO_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EBADF)


class Stamp(NamedTuple):
    """A file's size and version. Two nodes that see the same stamp are looking at one file.

    The inode is no part of it, as FUSE mounts give one file different ones.
    """

    size: int
    modified: int
    changed: int  # the ctime, which moves also when a copy keeps the size and the date

    @staticmethod
    def of(path: Path) -> "Stamp":
        status = path.stat()
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamp_of(path: Path) -> Stamp | None:
    """None unless this process can read such a file."""
    return Stamp.of(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None


def require_unchanged(path: Path, stamp: Stamp | None) -> None:
    """To be asked after a read, so that it covers the bytes that were read."""
    if stamp is not None and stamp_of(path) != stamp:
        raise SourceChanged(f"{path} changed during the run")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(paths: list[Path], checksum_of: Callable[[Path], str] = checksum) -> list[str]:
    """Return the SHA-256 of each file. Several are read at the same time."""
    with ThreadPoolExecutor(READ_TOGETHER) as threads:
        return list(threads.map(checksum_of, paths))


def publish(draft: Path, path: Path) -> None:
    """Give a finished file or folder its name, durably."""
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _NO_SYNC:
            raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(descriptor)
