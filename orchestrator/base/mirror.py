"""Copies of a bucket's smaller files on the driver's node, for readers that need a path."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workers.errors import InputError, size
from workers.runtime.scratch import Scratch
from workers.storage.bucket import BucketFolder, BucketObject

_REQUESTS = 8
_PIECE_BYTES = 64 << 20


def new_mirror() -> Path:
    """A private folder, which lasts as long as this process."""
    scratch = Scratch()
    atexit.register(scratch.remove)
    (folder := scratch.folder / "bucket").mkdir()
    return folder


def download(url: str, objects: Mapping[str, BucketObject], folder: Path) -> None:
    """These versions of the objects below `url`, under their names in `folder`."""
    origin = BucketFolder(url, "", objects)
    folder.mkdir(parents=True, exist_ok=True)
    needed = sum(each.size for each in objects.values())
    if needed > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{size(needed)} of {url} has to be copied, and {tempfile.gettempdir()} has "
            f"{size(free)} free; name fewer files, or set TMPDIR to a larger disk"
        )

    def copy(name: str) -> None:
        length = objects[name].size
        buffer = memoryview(bytearray(min(length, _PIECE_BYTES)))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            for offset in range(0, length, _PIECE_BYTES):
                origin.read_into(name, offset, piece := buffer[: length - offset])
                file.write(piece)

    with ThreadPoolExecutor(_REQUESTS) as pool:
        list(pool.map(copy, objects))
