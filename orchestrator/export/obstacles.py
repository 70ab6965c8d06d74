"""Refusing at the start an output that would harm an input, or could not take its name."""

import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.export.ownership import contents, mount_points
from workers.errors import InputError

_MOST_LINKS = 40  # the kernel follows no more


def refuse_inputs_in(folders: list[Path], inputs: Iterable[Path]) -> None:
    """An input is in a folder if the way to any of its files leads through it, by link or mount."""
    held = {key: folder for folder in folders for key in _identities(folder)}
    if not held:
        return
    for path in (file for each in inputs for file in _files_of(each.absolute(), folders)):
        for step in _steps_to(path):
            if folder := held.get(step) or held.get(_identity(step)):
                raise InputError(
                    f"the output folder {folder} holds the input {path}; choose another folder"
                )


def refuse_mounts(out: Path, partial: Path) -> None:
    mounts = mount_points()
    for folder in (out, partial):
        if folder in mounts or Path.cwd().is_relative_to(folder):
            raise InputError(
                f"{folder} is a mount point or holds the working folder, so a finished export "
                "cannot take its place; give a folder inside it"
            )
    for mount in mounts:
        if mount.is_relative_to(partial):
            raise InputError(f"{mount} is mounted in the run's own folder; unmount it")


def try_renames(out: Path, scratch: Path) -> None:
    """Do in `scratch`, a folder on the same disk, what the end of a run does."""
    full = scratch / "full"
    other = scratch / "other"
    for folder in (scratch / "draft", other):
        folder.mkdir()
        (folder / "draft").touch()
    if error := _rename(other / "draft", other / "file") or _rename(scratch / "draft", full):
        raise InputError(
            f"the file system of {out} cannot rename ({error.strerror}), so an export could not "
            "take its name there; give the bucket's own address, or write to a local disk"
        )
    # No folder may replace a full one, and any other obstacle is reported before that one. So
    # where that rule is seen to hold, `out` can be tried without being moved.
    if out.exists() and _rename(other, full) and (error := _rename(out, full)):
        harmless = [errno.ENOTEMPTY, errno.EEXIST]
        if not contents(out):  # an image's empty folder cannot move, but it can be replaced
            harmless.append(errno.EXDEV)
        if error.errno not in harmless:
            raise InputError(f"{out} cannot be replaced ({error.strerror}); choose another folder")


def _rename(path: Path, target: Path) -> OSError | None:
    try:
        path.replace(target)
    except OSError as error:
        return error
    return None


def _identities(folder: Path) -> Iterator[object]:
    """Its path, and the inodes of what is in it, by which a mount elsewhere is known."""
    if not folder.exists():
        return
    yield folder
    inside = {each for name in contents(folder) for each in (Path(name), *Path(name).parents)}
    yield from filter(None, (_identity(folder / name) for name in inside))


def _identity(path: Path) -> tuple[int, int] | None:
    """None for a file with several names, as losing one of those does not harm the others."""
    try:
        status = path.lstat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if path.is_dir() or status.st_nlink == 1 else None


def _files_of(path: Path, outputs: list[Path]) -> Iterator[Path]:
    """The input and all that is in it, but for the outputs, which may lie in an input's folder."""
    yield path
    seen = {os.path.realpath(each) for each in (path, *outputs)}
    for parent, folders, files in os.walk(path, followlinks=True):
        here = Path(parent)
        yield from (here / name for name in files)
        for name in list(folders):
            real = os.path.realpath(here / name)
            if real in seen or here.resolve().is_relative_to(real):
                folders.remove(name)
            else:
                seen.add(real)
                yield here / name


def _steps_to(path: Path) -> Iterator[Path]:
    """Each folder, link and file that opening this absolute path goes through."""
    at = Path("/")
    ahead = list(path.parts)
    links = 0
    while ahead and links <= _MOST_LINKS:
        step = Path(os.path.normpath(at / ahead.pop(0)))
        yield step
        if os.path.islink(step):
            links += 1
            ahead[:0] = step.readlink().parts
        else:
            at = step
