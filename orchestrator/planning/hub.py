"""Finding a model: a local folder, or a repository on the Hugging Face Hub."""

import glob
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.planning.file_kinds import OTHER_WEIGHTS, PICKLED_WEIGHTS, TRAINING_STATE
from workers.errors import InputError, RunError
from workers.storage.hub import HubRepo, is_not_found, without_secrets

log = logging.getLogger("shardline")

_NEVER_EXPORTED = (*OTHER_WEIGHTS, *TRAINING_STATE)


@dataclass(frozen=True)
class ModelSource:
    """A model's folder. With a `repo`, its weights may not have been downloaded yet."""

    folder: Path
    repo: HubRepo | None = None
    offline: bool = False  # the Hub could not be reached, so the cache's files are all there is
    unlisted: bool = False  # a mirror would not list the files, so each is asked for by name
    files: dict[str, int] = field(default_factory=dict)  # the sizes of all that the Hub listed

    @property
    def name(self) -> str:
        """What reports call the model: its name on the Hub, or its folder's without the path."""
        if self.repo is not None:
            return self.repo.name
        cached = self.folder.parent.parent.name
        is_snapshot = self.folder.parent.name == "snapshots" and cached.startswith("models--")
        return "/".join(cached.split("--")[1:]) if is_snapshot else self.folder.name

    @property
    def notices(self) -> list[str]:
        if self.repo is None or not self.unlisted:
            return []
        return [
            f"the Hub did not list the files of {self.repo.name}, so those that transformers "
            "reads were fetched by name; other side files could not be looked for"
        ]

    def download(self, skipped: Iterable[str] = ()) -> Path:
        if self.repo is not None and self.unlisted:
            from orchestrator.planning.hub_unlisted import fetch_weights

            with _explained(self.repo.name, self.repo.revision):
                fetch_weights(self.repo, set(skipped))
        elif self.repo is not None and not self.offline:
            pickled = PICKLED_WEIGHTS if self._has_safetensors() else ()
            patterns = [*_NEVER_EXPORTED, *pickled, *map(glob.escape, skipped)]
            _download(self.repo.name, self.repo.revision, patterns)
        return self.folder

    def _has_safetensors(self) -> bool:
        if any(self.folder.glob("model*.safetensors*")):
            return True
        try:
            return self.repo is not None and self.repo.size("model.safetensors") is not None
        except RunError as error:
            if any(self.folder.glob("pytorch_model*.bin")):
                return False
            raise InputError(str(error)) from None


def find(model: str | Path, revision: str | None = None) -> ModelSource:
    """Resolve a folder or Hub name. Only small files are fetched, unless weights are pickled."""
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise InputError(f"--revision is for a model on the Hub, and {path} is a folder")
        return ModelSource(path.absolute())
    if path.exists():
        raise InputError(f"{path} is a file; give the folder that holds config.json")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise InputError(f"no such model folder: {path}")
    with _explained(model, revision):
        unlisted = _listing_is_refused(model, revision) and _serves_config(model, revision)
        source = _find_unlisted(model, revision) if unlisted else _find_listed(model, revision)
    if not source._has_safetensors():
        source.download()
    return source


def locate(model: str | Path, revision: str | None = None) -> Path:
    """The folder that holds the model, after downloading it if need be."""
    source = find(model, revision)
    for notice in source.notices:
        log.warning(notice)
    return source.download()


def _find_listed(name: str, revision: str | None) -> ModelSource:
    weights = [*_NEVER_EXPORTED, *PICKLED_WEIGHTS, "*.safetensors"]
    folder, offline = _download(name, revision, weights)
    repo = _repo_at(name, folder)
    return ModelSource(folder, repo, offline, files={} if offline else _sizes(repo))


def _sizes(repo: HubRepo) -> dict[str, int]:
    """Empty if the Hub is out of reach, where the cache's files are all there is."""
    from huggingface_hub import HfApi, hf_api

    try:
        entries = HfApi().list_repo_tree(repo.name, revision=repo.revision, recursive=True)
        return {each.path: each.size for each in entries if isinstance(each, hf_api.RepoFile)}
    except Exception:  # whatever the HTTP library raises
        log.warning("the Hub did not list %s, so only its cached side files are seen", repo.name)
        return {}


def _find_unlisted(name: str, revision: str | None) -> ModelSource:
    from huggingface_hub import hf_hub_download

    from orchestrator.planning.hub_unlisted import fetch_side_files

    folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    repo = _repo_at(name, folder)
    fetch_side_files(repo, folder)
    return ModelSource(folder, repo, unlisted=True)


def _repo_at(name: str, folder: Path) -> HubRepo:
    """A folder in the cache is named after its commit."""
    from huggingface_hub import constants, get_token

    return HubRepo(name, folder.name, constants.ENDPOINT, get_token())


def _listing_is_refused(name: str, revision: str | None) -> bool:
    """Asked directly, as `snapshot_download` hides a refusal by returning what is cached."""
    from huggingface_hub import HfApi, errors

    api = HfApi()
    try:
        commit = api.model_info(name, revision=revision or "main").sha
        next(iter(api.list_repo_tree(name, revision=commit, recursive=True)), None)
    except errors.HfHubHTTPError:
        return True
    except Exception:  # unreachable, whatever the HTTP library raises; the download reports it
        pass
    return False


def _serves_config(name: str, revision: str | None) -> bool:
    """Whether the Hub serves config.json; False if only the cache has it. Else it raises."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision))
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


def _download(name: str, revision: str | None, skipped: list[str]) -> tuple[Path, bool]:
    """The model's folder in the cache, and whether the Hub was out of reach."""
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    with _explained(name, revision):
        try:
            return Path(snapshot_download(name, revision=revision, ignore_patterns=skipped)), False
        except errors.LocalEntryNotFoundError:
            # transformers caches only the files that it needs, and those are enough.
            config = try_to_load_from_cache(name, "config.json", revision=revision)
            if not isinstance(config, str):
                raise
            log.warning("the Hub cannot be reached, so only the cached files of %s are used", name)
            return Path(config).parent, True


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    """Turn the Hub's errors into an `InputError` that says what to change."""
    from huggingface_hub import errors, get_token

    try:
        yield
    except RunError as error:
        raise InputError(str(error)) from None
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
