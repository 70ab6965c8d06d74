"""A model's repository on the Hugging Face Hub, as a place to write."""

from collections.abc import Callable, Iterable
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote

from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    errors,
    get_token,
    utils,
)
from huggingface_hub.hf_api import RepoFile

from workers.errors import InputError, RunError
from workers.storage.hub import with_retries
from workers.storage.retries import stall_seconds, without_secrets

Answer = TypeVar("Answer")


class RemoteFile(NamedTuple):
    size: int
    sha256: str | None  # the Hub lists it only for a large file

    @staticmethod
    def of(content: bytes) -> "RemoteFile":
        return RemoteFile(len(content), sha256(content).hexdigest())

    def may_be(self, other: "RemoteFile") -> bool:
        """Whether it equals `other` as far as the Hub's listing shows."""
        return self.size == other.size and self.sha256 in (None, other.sha256)


class Repository:
    def __init__(self, name: str) -> None:
        """Create it, as a private one, if it does not exist. Refuse one that cannot be written."""
        self._api = api = HfApi()
        self.name = name
        if get_token() is None:
            raise InputError(f"pushing to {name} needs a token: set HF_TOKEN, or `hf auth login`")
        try:
            url = self._ask(lambda: api.create_repo(name, private=True, exist_ok=True))
            self.name = name if "/" in name else url.repo_id
            # The Hub answers a reader as if it had made the repository. This needs a writer.
            self.upload({"README.md": b""})
        except RunError as error:
            raise InputError(f"{error}. The token must be allowed to write there") from None
        self.url = f"{api.endpoint}/{self.name}"

    def files(self) -> dict[str, RemoteFile]:
        def ask() -> dict[str, RemoteFile]:
            try:
                tree = list(self._api.list_repo_tree(self.name, recursive=True))
            except errors.RevisionNotFoundError:  # it has no commit yet
                return {}
            found = (each for each in tree if isinstance(each, RepoFile))
            return {f.path: RemoteFile(f.size, f.lfs.sha256 if f.lfs else None) for f in found}

        return self._ask(ask)

    def read(self, name: str) -> bytes:
        """Return a file of the main branch, which must not come from the client's cache."""

        def ask() -> bytes:
            url = f"{self.url}/resolve/main/{quote(name)}"
            answer = utils.get_session().get(
                url, headers=utils.build_hf_headers(), timeout=stall_seconds()
            )
            utils.hf_raise_for_status(answer)
            return answer.content

        return self._ask(ask)

    def checksum(self, name: str, file: RemoteFile) -> str:
        """Return a file's SHA-256. The Hub lists that of large files, and a small one is read."""
        return file.sha256 or sha256(self.read(name)).hexdigest()

    def upload(self, files: dict[str, Path | bytes]) -> list[CommitOperationAdd]:
        """Send the large ones' bytes, unless the Hub has them. Nothing shows before a commit."""
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        self._ask(lambda: self._api.preupload_lfs_files(self.name, additions))
        return additions

    def commit(
        self, message: str, additions: list[CommitOperationAdd], deleted: Iterable[str] = ()
    ) -> None:
        changes: list[CommitOperation] = [*additions]
        changes += [CommitOperationDelete(name, False) for name in deleted]
        self._ask(lambda: self._api.create_commit(self.name, changes, commit_message=message))

    def _ask(self, request: Callable[[], Answer]) -> Answer:
        try:
            return with_retries(request)
        except Exception as error:  # the client and its HTTP library have errors of their own
            is_wrapper = type(error) is RuntimeError and isinstance(error.__cause__, Exception)
            cause = error.__cause__ if is_wrapper else error
            assert isinstance(cause, Exception)
            words = getattr(cause, "server_message", None) or without_secrets(cause, get_token())
            raise RunError(f"cannot push to {self.name}: {words}") from None
