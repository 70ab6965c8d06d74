"""A model on the Hugging Face Hub: finding its revision, downloading files, and reading ranges.

huggingface_hub is imported late, as it reads environment variables that the command sets first.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from workers.errors import InputError, RunError, some
from workers.io.remote_folder import (
    BUSY,
    PIECE_S,
    STREAMS,
    Answer,
    RemoteFolder,
    Retryable,
    in_pieces,
    retrying,
    stall_seconds,
    without_secrets,
)

log = logging.getLogger("shardline")

_resolving: dict[str, threading.Lock] = {}  # by file; a repository is pickled, and a lock cannot be


def folder_or_repo(model: str | Path, revision: str | None) -> "Path | HubRepo":
    """Find a model in a local folder, or else on the Hub. Only its config.json is downloaded.

    Args:
        model: A folder, or a name on the Hub.
        revision: A branch, tag or commit on the Hub; by default the latest.

    Raises:
        InputError: It is neither, or the Hub will not give it.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        if revision is not None:
            raise InputError(f"--revision is for a model on the Hub, and {path} is a folder")
        return path.absolute()
    if path.exists():
        raise InputError(f"{path} is a file; give the folder that holds config.json")
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise InputError(f"no such model folder: {path}")
    with _as_refusal(model, revision):
        return _find(model, revision)


class _AskAgain(OSError):
    """An answer came, but not the bytes."""


@dataclass(frozen=True, eq=False)
class _Resolved:
    """The Hub's answer about a file."""

    location: str  # a signed address on another server, or the Hub's own if it serves the file
    size: int | None


@dataclass(frozen=True, eq=False, kw_only=True)
class HubRepo(RemoteFolder):
    """One commit of a repository. Its `folder` is that commit's in the Hub's cache."""

    kind = "hub"
    endpoint: str
    token: str | None = field(repr=False)
    is_offline: bool = False  # the Hub could not be reached, so the cache's files are all there is
    # Only resolving counts toward the Hub's limit, which a large model's 100,000 tensors would pass
    # many times. Workers start from what the driver has resolved.
    _resolved: dict[str, _Resolved] = field(default_factory=dict, repr=False)

    @property
    def pin(self) -> str:
        return f"revision {self.revision}"

    @property
    def is_unlisted(self) -> bool:
        """Whether a mirror would not list the files, so that each is asked for by name."""
        return not self.files and not self.is_offline

    def download(self, files: Iterable[str]) -> None:
        """Download these files, and pass over those that the revision lacks."""
        wanted = sorted({file for file in files if self.is_unlisted or file in self.files})
        for file in wanted:
            if file.startswith("/") or ".." in PurePosixPath(file).parts:
                raise InputError(f"{self.name} names a file outside its own folder: {file}")

        def download(file: str) -> None:
            with self._explained(file, may_be_absent=self.is_unlisted):
                _download(self.name, file, self.revision)

        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(download, wanted))

    def download_weights(self, skipped: Collection[str] = ()) -> None:
        """Download the weights that transformers would choose, except the `skipped` files."""
        from workers.formats.headers import read_weight_map  # it imports torch

        for single in ("model.safetensors", "pytorch_model.bin"):
            index = self.folder / f"{single}.index.json"
            self.download([index.name])
            is_sharded = index.exists() and single not in self.files
            if is_sharded or (self.folder / single).exists() or self.size(single) is not None:
                wanted = {*read_weight_map(index).values()} if is_sharded else {single}
                self.download(wanted := wanted - set(skipped))
                if absent := sorted(name for name in wanted if not (self.folder / name).exists()):
                    raise InputError(
                        f"{self.name} lacks shards that its index lists: {some(absent)}"
                    )
                return
        raise InputError(
            f"{self.name} holds no weights: no model.safetensors, pytorch_model.bin or index"
        )

    def list_folder(self, folder: str) -> list[str]:
        """List the files in a folder of the repository, or none if the server refuses to."""
        from huggingface_hub import errors

        with self._explained(folder), suppress(errors.HfHubHTTPError):
            return list(_list_files(self.name, f"{self.revision}/{folder}"))
        return []

    def cached(self, file: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def size(self, file: str) -> int | None:
        """Return the size that a file has on the Hub, or None if it is not there."""
        if not self.is_unlisted:
            return self.files.get(file)
        with self._explained(file, may_be_absent=True):
            return with_retries(partial(self._resolve, file))[0].size
        return None

    def fetch_into(self, file: str, offset: int, out: memoryview) -> None:
        with self._explained(file):
            in_pieces(lambda *piece: with_retries(partial(self._read, file, *piece)), offset, out)

    def _size(self, path: Path) -> int | None:
        """Return a file's size. Without a listing, the Hub is asked only about likely shards."""
        if self.is_unlisted:
            index = self.folder / "model.safetensors.index.json"
            is_sharded = path.stem == "model" and index.exists()
            if path.suffix != ".safetensors" or (
                is_sharded and f'"{path.name}"' not in index.read_text()
            ):
                return None
        return self.size(self.name_of(path))

    def _resolve(self, file: str) -> tuple[_Resolved, bool]:
        """Return where the file is, and whether this call had to ask. Threads share one request.

        It names no range, as the Hub would sign the address for that range alone.
        """
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        with _resolving.setdefault(file, threading.Lock()):
            if known := self._resolved.get(file):
                return known, False
            found = get_hf_file_metadata(
                hf_hub_url(self.name, file, revision=self.revision, endpoint=self.endpoint),
                token=self.token,
                timeout=stall_seconds(),
                headers={"Accept": "*/*"},  # the default gets Xet's details, and no address
                endpoint=self.endpoint,
            )
            self._resolved[file] = _Resolved(found.location, found.size)
            return self._resolved[file], True

    def _forget(self, file: str, expired: _Resolved) -> None:
        with _resolving.setdefault(file, threading.Lock()):
            if self._resolved.get(file) is expired:  # else another thread has noticed first
                del self._resolved[file]

    def _read(self, file: str, offset: int, out: memoryview) -> int:
        from huggingface_hub import utils

        resolved, is_fresh = self._resolve(file)
        url = resolved.location
        is_signed = urlsplit(url).netloc != urlsplit(self.endpoint).netloc
        headers = utils.build_hf_headers(token=False if is_signed else self.token)
        headers["Range"] = f"bytes={offset}-{offset + len(out) - 1}"
        headers["Accept-Encoding"] = "identity"
        session = utils.get_session()
        with session.stream("GET", url, headers=headers, timeout=stall_seconds()) as answer:
            if is_signed and answer.is_error and answer.status_code not in BUSY:
                self._forget(file, resolved)
                if not is_fresh:
                    raise _AskAgain("its address has expired")
            utils.hf_raise_for_status(answer)
            skip = 0 if answer.status_code == 206 else offset  # a mirror may ignore the range
            _fill(out, answer.iter_bytes(), skip)
        return len(out)

    @contextmanager
    def _explained(self, file: str, may_be_absent: bool = False) -> Iterator[None]:
        """Turn any failure to fetch the file into a `RunError` that shows no secret."""
        try:
            yield
        except Exception as error:  # the client's HTTP library has errors of its own
            if may_be_absent and _is_not_found(error):
                return
            cause = without_secrets(error, self.token)
            raise RunError(f"cannot fetch {file} of {self.name} from the Hub: {cause}") from None


def cached_revision(name: str) -> str | None:
    """Return the commit that a Hub model was loaded at, if the cache has weights of just one."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "snapshots")
    weights = (path for end in ("safetensors", "bin") for path in snapshots.glob(f"*/*.{end}"))
    commits = {path.parent.name for path in weights}
    return commits.pop() if len(commits) == 1 else None


def with_retries(request: Callable[[], Answer]) -> Answer:
    """Make a request of the Hub, and again while it is busy, unreachable or cut short."""
    from huggingface_hub import constants

    return retrying(request, constants.ENDPOINT, _as_retryable)


def _find(name: str, revision: str | None) -> HubRepo:
    from huggingface_hub import HfApi, constants, errors, get_token, try_to_load_from_cache

    def at(folder: Path, files: dict[str, int], is_offline: bool = False) -> HubRepo:
        return HubRepo(
            folder=folder,
            name=name,
            revision=folder.name,  # a folder in the cache is named after its commit
            files=files,
            headers=folder.parent.with_name("shardline-headers") / folder.name,
            endpoint=constants.ENDPOINT,
            token=get_token(),
            is_offline=is_offline,
        )

    try:
        info = partial(HfApi().model_info, revision=revision or "main", timeout=stall_seconds())
        commit = str(with_retries(partial(info, name)).sha)
        files = _list_files(name, commit)
    except Exception as error:  # whatever the HTTP library raises
        is_refused = isinstance(error, errors.HfHubHTTPError) and _as_retryable(error) is None
        if is_refused and _serves_config(name, revision):
            return at(_download(name, "config.json", revision).parent, {})
        # transformers caches only the files that it needs, and those are enough.
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            if isinstance(error, OSError):
                raise
            raise OSError(str(error) or repr(error)) from None
        log.warning("the Hub cannot be reached, so only the cached files of %s are used", name)
        return at(Path(config).parent, {}, is_offline=True)
    if not (top := [file for file in files if "/" not in file]):
        raise InputError(f"{name} is not a transformers checkpoint: it has no config.json")
    first = "config.json" if "config.json" in top else min(top, key=files.__getitem__)
    _download(name, first, revision)  # the cache notes the branch's commit, for a run offline
    return at(_download(name, first, commit).parent, files)


def _list_files(name: str, tree: str) -> dict[str, int]:
    """Return the sizes of the files in a commit or its folder. The client's call has no timeout."""
    from huggingface_hub import constants, utils

    url = f"{constants.ENDPOINT}/api/models/{name}/tree/{tree}"
    headers = utils.build_hf_headers()
    entries = with_retries(
        lambda: list(utils.paginate(url, {"recursive": True}, headers, stall_seconds()))
    )
    return {each["path"]: each["size"] for each in entries if each["type"] == "file"}


def _download(name: str, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(with_retries(partial(hf_hub_download, name, file, revision=revision)))


def _serves_config(name: str, revision: str | None) -> bool:
    """Whether the Hub serves config.json; False if only the cache has it. Else it raises."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        url = hf_hub_url(name, "config.json", revision=revision)
        with_retries(partial(get_hf_file_metadata, url))
    except errors.RevisionNotFoundError:
        raise
    except errors.HfHubHTTPError as error:
        if isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str):
            return False
        if not _is_not_found(error):
            raise
        # A mirror may give the same bare 404 for a wrong revision as for a wrong name.
        if revision is not None and _serves_config(name, None):
            raise InputError(f"{name} has no revision {revision!r}") from None
        raise InputError(f"{name} is neither a local folder nor a model on the Hub") from None
    return True


@contextmanager
def _as_refusal(name: str, revision: str | None) -> Iterator[None]:
    """Turn the Hub's errors into an `InputError` that says what to change."""
    from huggingface_hub import errors, get_token

    try:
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


def _as_retryable(error: BaseException) -> Retryable | None:
    from huggingface_hub import errors, utils

    for each in (error, error.__cause__):
        if isinstance(each, errors.HfHubHTTPError) and each.response.status_code in BUSY:
            headers = each.response.headers
            limit = utils.parse_ratelimit_headers(headers)
            if limit is not None and not limit.remaining:
                return Retryable(limit.reset_in_seconds)
            asked = headers.get("Retry-After", "")
            return Retryable(int(asked) if asked.isdecimal() else 0)
        kinds = {kind.__name__ for kind in type(each).__mro__}  # the HTTP library has changed names
        if "TransportError" in kinds:
            return Retryable(is_unreachable=bool(kinds & {"ConnectError", "ConnectTimeout"}))
    is_cut_short = isinstance(error, _AskAgain) or "Consistency check" in str(error)
    return Retryable() if is_cut_short else None


def _is_not_found(error: BaseException) -> bool:
    """Whether a 404 caused it. The client blames the connection for a mirror's bare 404."""
    from huggingface_hub import errors

    return any(
        isinstance(each, errors.HfHubHTTPError) and each.response.status_code == 404
        for each in (error, error.__cause__)
    )


def _fill(out: memoryview, body: Iterator[bytes], skip: int) -> None:
    """Copy an answer's body into `out`, after its first `skip` bytes."""
    deadline = time.monotonic() + PIECE_S * (1 + skip / len(out))
    is_whole_file = skip > 0
    done = 0
    for data in body:
        wanted = memoryview(data)[skip : skip + len(out) - done]
        out[done : done + len(wanted)] = wanted
        done += len(wanted)
        is_whole_file |= len(wanted) < len(data)
        skip = max(0, skip - len(data))
        # A body that is read to its end leaves the connection open for the next.
        if (done == len(out) and is_whole_file) or time.monotonic() > deadline:
            break
    if done < len(out):
        raise _AskAgain(f"only {done:,} of {len(out):,} bytes came")
