"""Pushing an export. The last commit makes it loadable, and a rerun sends only what is missing."""

import shlex
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd

from orchestrator.base.mirror import download
from orchestrator.base.progress import Progress
from orchestrator.export.ownership import LOG, PAGE, REPORT, parse_report
from orchestrator.planning.file_kinds import CARD, LOADED, is_kind
from orchestrator.planning.side_files import SideFiles
from orchestrator.planning.source import ModelSource
from orchestrator.publishing.public_copy import PublicCopy, public_copy, refuse_local_parts
from orchestrator.publishing.repository import RemoteFile, Repository
from orchestrator.recipe.history import RECIPE
from workers.errors import InputError, RunError, size, some
from workers.runtime.scratch import Scratch
from workers.storage.bucket import BucketFolder

# For one commit. The Hub advises under 100 files, and limits the commits in an hour.
COMMIT_FILES = 50
_COMMIT_BYTES = 8 << 30


def check_before_work(repository: Repository, side: SideFiles, overwrite: bool) -> None:
    """Refuse now what the push at the end of a job would refuse."""
    refuse_local_parts(side)
    remote = repository.files()
    _refuse_replacing(repository, list(filter(_is_loaded, remote)), overwrite)
    shared = remote.keys() & {*side.copied, CARD, RECIPE} - {".gitattributes"}
    same = {name for name in shared - {CARD} if remote[name].holds(side.texts.get(name, b""))}
    _refuse_edited(repository, shared - same, overwrite)


def push_export(
    export: ModelSource,
    repository: Repository,
    overwrite: bool,
    progress: Progress,
    include: Collection[str] = (),
) -> dict[str, Any]:
    """Upload the public copy of a verified export. `include` has globs for further files."""
    copy = public_copy(export, repository.name, include)
    progress.notice(*(f"in the push, {notice}" for notice in copy.notices))
    try:
        sent = _Push(export, copy, repository, progress).run(overwrite)
    except RunError as error:
        again = ["shardline", "push", export.place, repository.name]
        again += ["--overwrite"] if overwrite else []
        again += [word for glob in include for word in ("--include-files", glob)]
        raise RunError(
            f"{error}. The export is whole, and this resumes: {shlex.join(again)}"
        ) from None
    progress.say(f"pushed to {repository.url}")
    return {"repo": repository.name, "url": repository.url, "files": sorted(copy.names), **sent}


class _Push:
    def __init__(
        self, export: ModelSource, copy: PublicCopy, repository: Repository, progress: Progress
    ) -> None:
        self._export = export
        self._copy = copy
        self._repository = repository
        self._progress = progress
        self._sizes = {name: len(content) for name, content in copy.rewritten.items()}
        for name in (*copy.shards, *copy.copied):
            self._sizes[name] = export.files.get(name) or (export.folder / name).stat().st_size

    def run(self, overwrite: bool) -> dict[str, int]:
        copy = self._copy
        repository = self._repository
        remote = repository.files()
        stale = [n for n in remote if n not in copy.names and (_is_loaded(n) or n == LOG)]
        changed = [name for name in copy.shards if name in remote and self._differs(name, remote)]
        _refuse_replacing(repository, stale + changed, overwrite)
        _refuse_edited(repository, self._edited(remote), overwrite)
        done = {name for name, file in remote.items() if copy.shards.get(name, "") == file.sha256}
        shards = [name for name in copy.shards if name not in done]
        # Until the last commit, what the repository held before stays whole.
        last: list[CommitOperationAdd] = []
        left = sum(self._sizes[name] for name in shards)
        for names in self._batches(shards):
            self._progress.say(f"pushing {len(names)} shards, with {size(left)} to go")
            additions = self._upload(names)
            last += [each for each in additions if each.path_in_repo in remote]
            if new := [each for each in additions if each.path_in_repo not in remote]:
                repository.commit(f"Add {len(new)} shards", new)
            left -= sum(self._sizes[name] for name in names)
        last += self._upload(copy.copied) + repository.upload({**copy.rewritten})
        # Shards take hours to send, and someone may have begun on the card meanwhile.
        _refuse_edited(repository, self._edited(repository.files()), overwrite)
        repository.commit("Publish the export", last, stale)
        remote = repository.files()
        if wrong := [n for n in sorted(copy.names) if n not in remote or self._differs(n, remote)]:
            raise RunError(f"after the push, {repository.name} lacks or has changed {some(wrong)}")
        return {"sent_shards": len(shards), "skipped_shards": len(done)}

    def _edited(self, remote: dict[str, RemoteFile]) -> Iterator[str]:
        """Yield the files that this push would change, and that are not as a push left them."""
        copy, repository = self._copy, self._repository
        changed = [
            name
            for name in remote.keys() & copy.names - {*copy.shards, REPORT, PAGE}
            if remote[name].size != self._sizes[name] or not self._is_there(name, remote[name])
        ]
        pushed = set()
        with suppress(RunError):  # what cannot be shown to be Shardline's own is not replaced
            report = parse_report(repository.read(REPORT)) if changed and REPORT in remote else {}
            for each in (each for each in report.get("files", ()) if each["file"] in changed):
                name = each["file"]
                found = remote[name].sha256 or sha256(repository.read(name)).hexdigest()
                pushed |= {name} if found == each.get("sha256") else set()
        yield from set(changed) - pushed

    def _is_there(self, name: str, file: RemoteFile) -> bool:
        store, path = self._export.store(), self._export.folder / name
        if name in self._copy.rewritten:
            return file.holds(self._copy.rewritten[name])
        if file.sha256 is not None:  # a large file, which is not read into memory
            return file.sha256 == store.checksum(path)
        return file.holds(store.read_all(path))

    def _differs(self, name: str, remote: dict[str, RemoteFile]) -> bool:
        file = remote[name]
        known = self._copy.shards.get(name)
        return file.size != self._sizes[name] or bool(known and file.sha256 not in (None, known))

    def _batches(self, shards: list[str]) -> Iterator[list[str]]:
        batch: list[str] = []
        for name in shards:
            batch.append(name)
            if len(batch) == COMMIT_FILES or sum(self._sizes[n] for n in batch) >= _COMMIT_BYTES:
                yield batch
                batch = []
        if batch:
            yield batch

    def _upload(self, names: list[str]) -> list[CommitOperationAdd]:
        """A bucket's files pass through this node's disk, a batch at a time."""
        origin = self._export.repo
        if not isinstance(origin, BucketFolder):
            return self._repository.upload({name: self._export.folder / name for name in names})
        with Scratch() as scratch:
            folder = scratch / "export"
            download(origin.name, {name: origin.objects[name] for name in names}, folder)
            additions = self._repository.upload({name: folder / name for name in names})
            for each in additions:
                if isinstance(each.path_or_fileobj, str):  # a small one goes with the commit
                    each.path_or_fileobj = Path(each.path_or_fileobj).read_bytes()
        return additions


def _is_loaded(name: str) -> bool:
    return is_kind(name, LOADED) or ("/" not in name and name.endswith(".safetensors"))


def _refuse_replacing(repository: Repository, names: list[str], overwrite: bool) -> None:
    if names and not overwrite:
        raise InputError(
            f"{repository.name} holds another model's files ({some(sorted(names))}); choose "
            "another repository, or pass --overwrite"
        )


def _refuse_edited(repository: Repository, names: Iterable[str], overwrite: bool) -> None:
    if not overwrite and (edited := sorted(names)):
        raise InputError(
            f"the push would replace what was written or edited on the Hub: {some(edited)} of "
            f"{repository.name}. Copy an edited card into the export, or pass "
            "--overwrite"
        )
