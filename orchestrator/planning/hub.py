"""Finding a model: a local folder, one in a bucket, or a repository on the Hugging Face Hub."""

import logging
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from orchestrator.base.addresses import bucket_url
from orchestrator.planning.buckets import find_in_bucket
from orchestrator.planning.file_kinds import OTHER_WEIGHTS, PICKLED_WEIGHTS, TRAINING_STATE, is_kind
from orchestrator.planning.source import ModelSource
from workers.errors import InputError, RunError, refusing, size
from workers.storage.hub import HubRepo, as_retryable, is_not_found, with_retries
from workers.storage.remote_folder import RemoteFolder
from workers.storage.retries import stall_seconds, without_secrets

log = logging.getLogger("shardline")

_NEVER_EXPORTED = (*OTHER_WEIGHTS, *TRAINING_STATE)
_REQUESTS = 8  # files asked for at once


@dataclass(frozen=True, kw_only=True)
class HubSource(ModelSource):
    """A revision's folder in the cache, whose weights may not have been downloaded."""

    repo: HubRepo
    offline: bool = False  # the Hub could not be reached, so the cache's files are all there is
    unlisted: bool = False  # a mirror would not list the files, so each is asked for by name

    @property
    def name(self) -> str:
        return self.repo.name

    @property
    def notices(self) -> list[str]:
        if not self.unlisted:
            return []
        return [
            f"the Hub did not list the files of {self.repo.name}, so those that transformers "
            "reads were fetched by name; other side files could not be looked for"
        ]

    def store(self) -> RemoteFolder:
        headers = self.folder.parent.with_name("shardline-headers") / self.repo.revision
        return RemoteFolder(self.folder, self.repo, self.files, headers)

    def provide(
        self, side_files: Collection[str], shards: Collection[str], on_cluster: bool
    ) -> list[str]:
        """On one machine the weights go into the cache, if they fit. Else workers read ranges."""
        store = self.store()
        with refusing():
            absent = (self.folder / name for name in shards if not (self.folder / name).exists())
            needed = sum(stamp.size for stamp in map(store.stat, absent) if stamp)
        free = shutil.disk_usage(self.folder).free
        self.download(skipped=shards if on_cluster or needed > free else ())
        if on_cluster or needed <= free:
            return []
        return [
            f"the weights are read from the Hub as they are needed, since they take {size(needed)} "
            f"and its cache's disk has {size(free)} free"
        ]

    def download(self, skipped: Iterable[str] = ()) -> Path:
        if self.unlisted:
            from orchestrator.planning.hub_unlisted import fetch_weights

            with _explained(self.repo.name, self.repo.revision):
                fetch_weights(self.repo, set(skipped))
        elif not self.offline:
            unwanted = (*_NEVER_EXPORTED, *(PICKLED_WEIGHTS if self.has_safetensors() else ()))
            _download(self.repo, self.files.keys() - set(skipped), unwanted)
        return self.folder

    def has_safetensors(self) -> bool:
        if any(self.folder.glob("model*.safetensors*")):
            return True
        if self.files:
            return "model.safetensors" in self.files
        try:
            return self.repo.size("model.safetensors") is not None
        except RunError as error:
            if any(self.folder.glob("pytorch_model*.bin")):
                return False
            raise InputError(str(error)) from None


def find(model: str | Path, revision: str | None = None) -> ModelSource:
    """Only small files are fetched, unless weights are pickled."""
    url = bucket_url(model)
    path = Path(model).expanduser()
    if url or path.is_dir():
        if revision is not None:
            raise InputError(f"--revision is for a model on the Hub, and {url or path} is a folder")
        return find_in_bucket(url) if url else ModelSource(path.absolute())
    if path.exists():
        raise InputError(f"{path} is a file; give the folder that holds config.json")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise InputError(f"no such model folder: {path}")
    with _explained(model, revision):
        source = _find_on_hub(model, revision)
    if not source.has_safetensors():
        source.download()
    return source


def cached_revision(name: str) -> str | None:
    """Return the commit that a Hub model was loaded at, if the cache has weights of just one."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots")
    weights = (path for end in ("safetensors", "bin") for path in snapshots.glob(f"*/*.{end}"))
    commits = {path.parent.name for path in weights}
    return commits.pop() if len(commits) == 1 else None


def locate(model: str | Path, revision: str | None = None) -> Path:
    """The folder that holds a local or a Hub model, after downloading it if need be."""
    return whole_folder(find(model, revision))


def whole_folder(source: ModelSource) -> Path:
    for notice in source.notices:
        log.warning(notice)
    return source.download() if isinstance(source, HubSource) else source.folder


def _find_on_hub(name: str, revision: str | None) -> HubSource:
    from huggingface_hub import errors

    try:
        commit, files = with_retries(partial(_list, name, revision))
    except Exception as error:  # whatever the HTTP library raises
        is_refused = isinstance(error, errors.HfHubHTTPError) and as_retryable(error) is None
        if is_refused and _serves_config(name, revision):
            return _find_unlisted(name, revision)
        return _find_cached(name, revision, error)
    if not (top := [file for file in files if "/" not in file]):
        raise InputError(f"{name} is not a transformers checkpoint: it has no config.json")
    first = "config.json" if "config.json" in top else min(top, key=files.__getitem__)
    _download_unpinned(name, first, revision)
    repo = _repo_at(name, commit)
    _download(repo, files, (*_NEVER_EXPORTED, *PICKLED_WEIGHTS, "*.safetensors"))
    return HubSource(folder=repo.download(first).parent, repo=repo, files=files)


def _list(name: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """The commit and its files' sizes. The client's own calls would wait for ever on a stall."""
    from huggingface_hub import HfApi, constants, utils

    commit = HfApi().model_info(name, revision=revision or "main", timeout=stall_seconds()).sha
    tree = f"{constants.ENDPOINT}/api/models/{name}/tree/{commit}"
    entries = utils.paginate(tree, {"recursive": True}, utils.build_hf_headers(), stall_seconds())
    return str(commit), {each["path"]: each["size"] for each in entries if each["type"] == "file"}


def _find_cached(name: str, revision: str | None, cause: Exception) -> HubSource:
    """transformers caches only the files that it needs, and those are enough."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config, str):
        raise cause if isinstance(cause, OSError) else OSError(str(cause) or repr(cause))
    log.warning("the Hub cannot be reached, so only the cached files of %s are used", name)
    folder = Path(config).parent
    return HubSource(folder=folder, repo=_repo_at(name, folder.name), offline=True)


def _find_unlisted(name: str, revision: str | None) -> HubSource:
    from orchestrator.planning.hub_unlisted import fetch_side_files

    folder = _download_unpinned(name, "config.json", revision).parent
    repo = _repo_at(name, folder.name)  # a folder in the cache is named after its commit
    fetch_side_files(repo, folder)
    return HubSource(folder=folder, repo=repo, unlisted=True)


def _repo_at(name: str, commit: str) -> HubRepo:
    from huggingface_hub import constants, get_token

    return HubRepo(name, commit, constants.ENDPOINT, get_token())


def _serves_config(name: str, revision: str | None) -> bool:
    """Whether the Hub serves config.json; False if only the cache has it. Else it raises."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        with_retries(
            partial(get_hf_file_metadata, hf_hub_url(name, "config.json", revision=revision))
        )
    except errors.RevisionNotFoundError:
        raise
    except errors.HfHubHTTPError as error:
        if isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str):
            return False
        if not is_not_found(error):
            raise
        # A mirror may give the same bare 404 for a wrong revision as for a wrong name.
        if revision is not None and _serves_config(name, None):
            raise InputError(f"{name} has no revision {revision!r}") from None
        raise InputError(f"{name} is neither a local folder nor a model on the Hub") from None
    return True


def _download_unpinned(name: str, file: str, revision: str | None) -> Path:
    """This also notes in the cache which commit a branch is, for a later run that is offline."""
    from huggingface_hub import hf_hub_download

    return Path(with_retries(partial(hf_hub_download, name, file, revision=revision)))


def _download(repo: HubRepo, files: Iterable[str], unwanted: Iterable[str]) -> None:
    with refusing(), ThreadPoolExecutor(_REQUESTS) as pool:
        list(pool.map(repo.download, sorted(f for f in files if not is_kind(f, unwanted))))


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """Turn the Hub's errors into an `InputError` that says what to change."""
    from huggingface_hub import errors, get_token

    try:
        with refusing():
            yield
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {revision!r}") from None
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated: accept its terms on the Hub, and log in") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(f"{name} is neither a local folder nor a model on the Hub") from None
    except (errors.HfHubHTTPError, OSError) as error:
        cause = without_secrets(error, get_token())
        raise InputError(
            f"{name} is not a local folder, and cannot be fetched from the Hub: {cause}"
        ) from None
