"""One revision of a model on the Hugging Face Hub."""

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
from workers.storage.retries import Answer, Setback, stall_seconds, without_secrets


class _AskAgain(OSError):
    """An answer came, but not the bytes."""


@dataclass(frozen=True)
class HubRepo(Origin):
    kind = "hub"
    name: str
    revision: str  # a commit
    endpoint: str
    token: str | None = field(repr=False)
    # The signed address that each file redirects to. Only redirects count toward the Hub's limit,
    # which a large model's 100,000 tensors would pass many times.
    _locations: dict[str, str] = field(default_factory=dict, repr=False, compare=False)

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
        from huggingface_hub import get_hf_file_metadata

        with self._explained(file), _unless_absent():
            ask = partial(get_hf_file_metadata, self._url(file), self.token, stall_seconds())
            return patiently(partial(ask, endpoint=self.endpoint)).size
        return None

    def read_into(self, file: str, offset: int, out: memoryview) -> None:
        with self._explained(file):
            in_pieces(lambda *piece: patiently(partial(self._read, file, *piece)), offset, out)

    def _read(self, file: str, offset: int, out: memoryview) -> int:
        from huggingface_hub import utils

        location = self._locations.get(file)
        url = location or self._url(file)
        headers = utils.build_hf_headers(token=False if location else self.token)
        headers["Range"] = f"bytes={offset}-{offset + len(out) - 1}"
        headers["Accept-Encoding"] = "identity"
        session = utils.get_session()
        with session.stream("GET", url, headers=headers, timeout=stall_seconds()) as answer:
            if location and answer.is_error and answer.status_code not in retries.BUSY:
                self._locations.pop(file, None)
                raise _AskAgain("its address has expired")
            utils.hf_raise_for_status(answer)
            if urlsplit(str(answer.url)).netloc != urlsplit(self.endpoint).netloc:
                self._locations[file] = str(answer.url)
            skip = 0 if answer.status_code == 206 else offset  # a mirror may ignore the range
            _fill(out, answer.iter_bytes(), skip)
        return len(out)

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        download = partial(hf_hub_download, self.name, file, revision=self.revision)
        return Path(patiently(partial(download, endpoint=self.endpoint, token=self.token)))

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


def patiently(request: Callable[[], Answer]) -> Answer:
    from huggingface_hub import constants

    return retries.retrying(request, constants.ENDPOINT, setback_of)


def setback_of(error: BaseException) -> Setback | None:
    from huggingface_hub import errors, utils

    for each in (error, error.__cause__):
        if isinstance(each, errors.HfHubHTTPError) and each.response.status_code in retries.BUSY:
            headers = each.response.headers
            limit = utils.parse_ratelimit_headers(headers)
            if limit is not None and not limit.remaining:
                return Setback(limit.reset_in_seconds)
            asked = headers.get("Retry-After", "")
            return Setback(int(asked) if asked.isdecimal() else 0)
        kinds = {kind.__name__ for kind in type(each).__mro__}  # the HTTP library has changed names
        if "TransportError" in kinds:
            return Setback(is_unreachable=bool(kinds & {"ConnectError", "ConnectTimeout"}))
    return Setback() if isinstance(error, _AskAgain) or "Consistency check" in str(error) else None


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
