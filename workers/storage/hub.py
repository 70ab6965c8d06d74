"""One revision of a model on the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from workers.errors import RunError


@dataclass(frozen=True)
class HubRepo:
    name: str
    revision: str  # a commit, so that every node gets the same bytes
    endpoint: str
    token: str | None = field(repr=False)

    def download(self, file: str) -> Path:
        """The file's place in this node's cache."""
        with self._explained(file):
            return self._download(file)

    def download_if_present(self, file: str) -> Path | None:
        """None if the revision has no such file."""
        with self._explained(file), _unless_absent():
            return self._download(file)
        return None

    def size(self, file: str) -> int | None:
        """None if the revision has no such file."""
        from huggingface_hub import get_hf_file_metadata

        with self._explained(file), _unless_absent():
            url = self._url(file)
            return get_hf_file_metadata(url, token=self.token, endpoint=self.endpoint).size
        return None

    def read(self, file: str, offset: int, length: int) -> bytes:
        from huggingface_hub import constants, utils

        headers = utils.build_hf_headers(token=self.token)
        headers["Range"] = f"bytes={offset}-{offset + length - 1}"
        options = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        with (
            self._explained(file),
            utils.http_stream_backoff("GET", self._url(file), headers=headers, **options) as answer,  # type: ignore[arg-type]
        ):
            utils.hf_raise_for_status(answer)
            skip = 0 if answer.status_code == 206 else offset  # a mirror may ignore the range
            data = bytearray()
            for piece in answer.iter_bytes():
                data += piece[skip:]
                skip = max(0, skip - len(piece))
                if len(data) >= length:
                    break
            return bytes(data[:length])

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(
            hf_hub_download(
                self.name, file, revision=self.revision, endpoint=self.endpoint, token=self.token
            )
        )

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


def is_not_found(error: BaseException) -> bool:
    """A mirror's 404 may lack the Hub's error code, and the client then blames the connection."""
    from huggingface_hub import errors

    return any(
        isinstance(each, errors.HfHubHTTPError) and each.response.status_code == 404
        for each in (error, error.__cause__)
    )


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_not_found(error):
            raise


def without_secrets(error: Exception, token: str | None) -> str:
    """An error's first line. A redirect's address is signed, so queries are left out too."""
    text = str(error).replace(token, "<token>") if token else str(error)
    line = next(iter(text.strip().splitlines()), type(error).__name__)
    return re.sub(r"(?<=\S)\?\S+|(?<=://)[^/\s]+@", "", line)
