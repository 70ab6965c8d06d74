"""An output in a bucket. Shards and the run's state go there at once, and the rest at the end.

Until then the config, the side files and the report are in a folder on the driver's node.
"""

import math
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from orchestrator.base.addresses import BucketUrl
from orchestrator.base.progress import Progress
from orchestrator.base.repeating import every
from orchestrator.export.bucket_publishing import Publisher, delete_all
from orchestrator.export.journal_file import BucketJournal
from orchestrator.export.lease import Lease
from orchestrator.export.output import Output
from orchestrator.export.ownership import LOG, STATE
from orchestrator.planning.source import ModelSource
from workers.errors import InputError, RunError, refusing
from workers.storage.bucket import UNIQUE_SHARD, Bucket, BucketFolder

_LOG_S = 15  # between uploads of the log


class BucketOutput(Output):
    bucket: Bucket

    def __init__(
        self, url: BucketUrl, overwrite: bool, inputs: Iterable[BucketUrl], progress: Progress
    ) -> None:
        """Nothing is created yet."""
        for each in inputs:
            if url.holds(each):
                raise InputError(f"the output folder {url} holds the input {each}; choose another")
        self._local = Path(tempfile.gettempdir(), f"shardline-output-{uuid.uuid4().hex}")
        super().__init__(self._local / "export")
        self.place = url
        self.scratch = self._local / uuid.uuid4().hex
        self.store = self.bucket = Bucket(str(url), self.partial)
        self._lease = Lease(self.bucket, self.state / "lease", progress.say)
        self.journal = BucketJournal(self.bucket, self.state / "journal", self._lease.require)
        self._publisher = Publisher(self.bucket, overwrite, self._lease.require, progress.notice)
        self._settled: set[str] = set()  # the objects that no present worker is about to hand over
        self._uploaded_log = b""
        self._logging = ExitStack()

    def set_source(self, source: ModelSource) -> None:
        """One in a bucket is among the inputs."""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._local, ignore_errors=True)
            self._local.mkdir(mode=0o700)
            self.partial.mkdir()
            self.scratch.mkdir()
            with refusing():
                self.bucket.objects(self.state)  # a missing bucket is named best by a listing
                stack.enter_context(self._lease.held())
                self._settled = set(self._publisher.look())
                with suppress(FileNotFoundError):
                    self._uploaded_log = self.bucket.read_all(self.state / LOG)
                    self.log.write_bytes(self._uploaded_log)
            stack.enter_context(self._logging).callback(self._upload_log)
            self._logging.enter_context(every(_LOG_S, self._upload_log))
            yield

    def spare_bytes(self, nbytes: int, keeps_shards: bool = False) -> float:
        return math.inf

    def require_space(self, nbytes: int) -> None:
        """A bucket has no end."""

    def open_inbox(self) -> Path:
        self._settled = set(self.bucket.objects())
        return self.state

    def adopt(self, file: str, folder: Path | None = None) -> None:
        self._settled.add(self._name((folder or self.partial) / file))

    def reject(self, pattern: str) -> None:
        """They go with the rest of the run's state."""

    def size_of(self, path: Path) -> int | None:
        return self.bucket.require(path).size

    def save(self, path: Path, data: bytes) -> None:
        self._lease.require()
        super().save(path, data)
        self._settled.add(self._name(path))

    def discard(self, files: Iterable[str]) -> None:
        self._delete(set(files) - self._publisher.loaded_shards)

    def record(self, names: Iterable[str]) -> None:
        """A shard's name shows whose it is."""

    def clear(self, keep: set[str]) -> None:
        self.discard(set(filter(UNIQUE_SHARD.fullmatch, self._settled)) - keep)

    def begin_export(self, keep: set[str]) -> None:
        self.clear(keep)

    def announce_replacement(self) -> None:
        """That is known only once the export's own files are."""

    def as_model(self, shards: Iterable[str]) -> ModelSource:
        names = set(shards)
        objects = {name: each for name, each in self.bucket.objects().items() if name in names}
        sizes = {name: each.size for name, each in objects.items()}
        return ModelSource(self.partial, BucketFolder(self.bucket.url, "", objects), sizes)

    def publish(self) -> None:
        self._logging.close()
        self._publisher.publish()
        # The journal goes last but for the lease: while it is there, a rerun finishes the work.
        kept = (f"{STATE}/journal/", f"{STATE}/lease")
        self._delete(
            name
            for name in self.bucket.objects()
            if name.startswith(f"{STATE}/") and not name.startswith(kept)
        )
        self.journal.delete()

    def _delete_state(self, folder: Path) -> None:
        self._delete([name for name in self._settled if name.startswith(f"{self._name(folder)}/")])

    def _delete(self, names: Iterable[str]) -> None:
        self._lease.require()
        delete_all(self.bucket, names := list(names))
        self._settled.difference_update(names)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.partial).as_posix()

    def _upload_log(self) -> None:
        with suppress(RunError, OSError):  # the next upload has all of it again
            if (text := self.log.read_bytes()) != self._uploaded_log:
                self._lease.require()
                super().save(self.state / LOG, text)
                self._uploaded_log = text
