"""One revision of a model on the Hugging Face Hub."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from workers.errors import RunError
from workers.storage import retries
from workers.storage.origin import Origin, in_pieces
from workers.storage.retries import Answer, Retryable, stall_seconds, without_secrets

_resolving: dict[str, threading.Lock] = {}  # by file; a repository is pickled, and a lock cannot be


class _AskAgain(OSError):
    """An answer came, but not the bytes."""


@dataclass(frozen=True, eq=False)
class _Resolved:
    """The Hub's answer about a file."""

    location: str  # a signed address on another server, or the Hub's own if it serves the file
    size: int | None


@dataclass(frozen=True)
class HubRepo(Origin):
    kind = "hub"
    name: str
    revision: str  # a commit
    endpoint: str
    token: str | None = field(repr=False)
    # Only resolving counts toward the Hub's limit, which a large model's 100,000 tensors would pass
    # many times. Workers start from what the driver has resolved.
    _resolved: dict[str, _Resolved] = field(default_factory=dict, repr=False, compare=False)

    @property
    def pin(self) -> str:
        return f"revision {self.revision}"

    def download(self, file: str) -> Path:
        """The file's place in this node's cache."""
        with self._explained(file):
            return self._download(file)

    def download_if_present(self, file: str) -> Path | None:
        """None if the revision has no such file."""
        with self._explained(file), _unless_absent():
            return self._download(file)
        return None

    def cached(self, file: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def size(self, file: str) -> int | None:
        with self._explained(file), _unless_absent():
            return with_retries(partial(self._resolve, file))[0].size
        return None

    def read_into(self, file: str, offset: int, out: memoryview) -> None:
        with self._explained(file):
            in_pieces(lambda *piece: with_retries(partial(self._read, file, *piece)), offset, out)

    def _resolve(self, file: str) -> tuple[_Resolved, bool]:
        """Where the file is, and whether this call had to ask. Threads share one request.

        It names no range, as the Hub would sign the address for that range alone.
        """
        from huggingface_hub import get_hf_file_metadata

        with _lock_of(file):
            if known := self._resolved.get(file):
                return known, False
            found = get_hf_file_metadata(
                self._url(file),
                token=self.token,
                timeout=stall_seconds(),
                headers={
                    "Accept": "*/*"
                },  # the client's default gets Xet's details, and no address
                endpoint=self.endpoint,
            )
            self._resolved[file] = _Resolved(found.location, found.size)
            return self._resolved[file], True

    def _forget(self, file: str, expired: _Resolved) -> None:
        with _lock_of(file):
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
            if is_signed and answer.is_error and answer.status_code not in retries.BUSY:
                self._forget(file, resolved)
                if not is_fresh:
                    raise _AskAgain("its address has expired")
            utils.hf_raise_for_status(answer)
            skip = 0 if answer.status_code == 206 else offset  # a mirror may ignore the range
            _fill(out, answer.iter_bytes(), skip)
        return len(out)

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        download = partial(hf_hub_download, self.name, file, revision=self.revision)
        return Path(with_retries(partial(download, endpoint=self.endpoint, token=self.token)))

    def _url(self, file: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.name, file, revision=self.revision, endpoint=self.endpoint)

    @contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's HTTP library has errors of its own
            cause = without_secrets(error, self.token)
            raise RunError(f"cannot fetch {file} of {self.name} from the Hub: {cause}") from None


def _lock_of(file: str) -> threading.Lock:
    return _resolving.setdefault(file, threading.Lock())


def with_retries(request: Callable[[], Answer]) -> Answer:
    from huggingface_hub import constants

    return retries.retrying(request, constants.ENDPOINT, as_retryable)


def as_retryable(error: BaseException) -> Retryable | None:
    from huggingface_hub import errors, utils

    for each in (error, error.__cause__):
        if isinstance(each, errors.HfHubHTTPError) and each.response.status_code in retries.BUSY:
            headers = each.response.headers
            limit = utils.parse_ratelimit_headers(headers)
            if limit is not None and not limit.remaining:
                return Retryable(limit.reset_in_seconds)
            asked = headers.get("Retry-After", "")
            return Retryable(int(asked) if asked.isdecimal() else 0)
        kinds = {kind.__name__ for kind in type(each).__mro__}  # the HTTP library has changed names
        if "TransportError" in kinds:
            return Retryable(is_unreachable=bool(kinds & {"ConnectError", "ConnectTimeout"}))
    return (
        Retryable() if isinstance(error, _AskAgain) or "Consistency check" in str(error) else None
    )


def is_not_found(error: BaseException) -> bool:
    """A mirror's 404 may lack the Hub's error code, and the client then blames the connection."""
    from huggingface_hub import errors

    return any(
        isinstance(each, errors.HfHubHTTPError) and each.response.status_code == 404
        for each in (error, error.__cause__)
    )


def _fill(out: memoryview, body: Iterator[bytes], skip: int) -> None:
    deadline = time.monotonic() + retries.PIECE_S * (1 + skip / len(out))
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


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_not_found(error):
            raise
