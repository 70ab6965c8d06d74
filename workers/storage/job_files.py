"""Which of the driver's files its file server gives out and takes in."""

from dataclasses import dataclass, field
from pathlib import Path

from workers.errors import RunError
from workers.storage.durable import Stamp
from workers.storage.remote_folder import RemoteFolder


@dataclass
class JobFiles:
    sources: set[Path] = field(default_factory=set)  # by these very names, as they may be links
    remote: dict[Path, RemoteFolder] = field(default_factory=dict)  # and not here
    results: Path | None = None  # all that is in this folder may be read
    inbox: Path | None = None  # the one folder that may be written
    bucket_schemes: set[str] = field(default_factory=set)  # keys are lent only for these
    checksums: dict[tuple[Path, Stamp], str] = field(default_factory=dict)  # of sources, so far

    def readable(self, path: Path) -> Path:
        is_result = _is_inside(path, self.results) or _is_inside(path, self.inbox)
        return _allowed(path, path in self.sources or is_result)

    def writable(self, path: Path) -> Path:
        return _allowed(path, _is_inside(path, self.inbox))


def _is_inside(path: Path, folder: Path | None) -> bool:
    return folder is not None and path.resolve().is_relative_to(folder.resolve())


def _allowed(path: Path, is_allowed: bool) -> Path:
    if not is_allowed:
        raise RunError(f"the driver does not serve {path}, which is not one of this job's files")
    return path
