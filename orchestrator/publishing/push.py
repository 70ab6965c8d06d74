"""Pushing an export. The last commit makes it loadable, and a rerun sends only what is missing."""

import shlex
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd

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
    ours = {name: RemoteFile.of(side.texts[name]) for name in shared & side.texts.keys() - {CARD}}
    same = {n for n, file in ours.items() if repository.checksum(n, remote[n]) == file.sha256}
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
        sent = _push(export, copy, repository, overwrite, progress)
    except RunError as error:
        again = ["shardline", "push", export.place, repository.name]
        again += ["--overwrite"] if overwrite else []
        again += [word for glob in include for word in ("--include-files", glob)]
        raise RunError(
            f"{error}. The export is whole, and this resumes: {shlex.join(again)}"
        ) from None
    progress.say(f"pushed to {repository.url}")
    return {"repo": repository.name, "url": repository.url, "files": sorted(copy.files), **sent}


def _push(
    export: ModelSource,
    copy: PublicCopy,
    repository: Repository,
    overwrite: bool,
    progress: Progress,
) -> dict[str, int]:
    remote = repository.files()
    stale = [n for n in remote if n not in copy.files and (_is_loaded(n) or n == LOG)]
    changed = [n for n in copy.shards if n in remote and not remote[n].may_be(copy.files[n])]
    _refuse_replacing(repository, stale + changed, overwrite)
    _refuse_edited(repository, _edited_files(copy, repository), overwrite)
    shards = [name for name in copy.shards if remote.get(name) != copy.files[name]]
    # Until the last commit, what the repository held before stays whole.
    last: list[CommitOperationAdd] = []
    left = sum(copy.files[name].size for name in shards)
    for names in _batches(shards, copy):
        progress.say(f"pushing {len(names)} shards, with {size(left)} to go")
        additions = _upload(export, names, repository)
        last += [each for each in additions if each.path_in_repo in remote]
        if new := [each for each in additions if each.path_in_repo not in remote]:
            repository.commit(f"Add {len(new)} shards", new)
        left -= sum(copy.files[name].size for name in names)
    last += _upload(export, copy.copied, repository) + repository.upload({**copy.rewritten})
    # Shards take hours to send, and someone may have begun on the card meanwhile.
    _refuse_edited(repository, _edited_files(copy, repository), overwrite)
    repository.commit("Publish the export", last, stale)
    remote = repository.files()
    if wrong := [
        n for n, file in copy.files.items() if not (n in remote and remote[n].may_be(file))
    ]:
        raise RunError(f"after the push, {repository.name} lacks or has changed {some(wrong)}")
    return {"sent_shards": len(shards), "skipped_shards": len(copy.shards) - len(shards)}


def _edited_files(copy: PublicCopy, repository: Repository) -> Iterator[str]:
    """Yield the files that this push would change, and that are not as a push left them."""
    remote = repository.files()
    report = parse_report(repository.read(REPORT)) if REPORT in remote else {}
    pushed = {each["file"]: each.get("sha256") for each in report.get("files", ())}
    for name in remote.keys() & copy.files.keys() - {*copy.shards, REPORT, PAGE}:
        known = (copy.files[name].sha256, pushed.get(name))
        if repository.checksum(name, remote[name]) not in known:
            yield name


def _batches(shards: list[str], copy: PublicCopy) -> Iterator[list[str]]:
    batch: list[str] = []
    for name in shards:
        batch.append(name)
        if len(batch) == COMMIT_FILES or sum(copy.files[n].size for n in batch) >= _COMMIT_BYTES:
            yield batch
            batch = []
    if batch:
        yield batch


def _upload(
    export: ModelSource, names: list[str], repository: Repository
) -> list[CommitOperationAdd]:
    """A bucket's files pass through this node's disk, a batch at a time."""
    origin = export.repo
    if not isinstance(origin, BucketFolder):
        return repository.upload({name: export.folder / name for name in names})
    with Scratch() as scratch:
        folder = scratch / "export"
        BucketFolder.of(origin.name, origin.objects, folder).download(names)
        additions = repository.upload({name: folder / name for name in names})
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
