"""Data in a bucket: an object, a folder or a glob, which is copied here and then read as files."""

import glob
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from orchestrator.base.addresses import BucketUrl
from workers.errors import InputError, refusing
from workers.storage.bucket import Bucket, BucketFolder


def local_copy(url: BucketUrl) -> str:
    """Download the objects that `url` names, and return the matching local path or glob."""
    scheme, _, bucket, *parts = url.split("/")
    top = f"{scheme}//{bucket}"
    plain = Path(*takewhile(lambda part: not glob.has_magic(part), parts))
    with refusing():
        if parts and (found := Bucket(top).find(Path(*parts))) and found.size:
            objects = {"/".join(parts): found}
        else:
            below = {
                (plain / name).as_posix(): each for name, each in Bucket(top).objects(plain).items()
            }
            pattern = "/".join(parts).replace("**/", "*")
            objects = {
                name: each
                for name, each in below.items()
                if not parts or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")
            }
        if not objects:
            raise InputError(f"no such file: {url}")
        copies = BucketFolder.of(top, objects)
        copies.download(objects)
    return str(copies.folder.joinpath(*parts))
