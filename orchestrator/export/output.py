"""What a run asks of the place where its export goes: a folder, or a bucket."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from orchestrator.export.journal_file import JournalFile
from orchestrator.export.ownership import LOG, STATE
from orchestrator.planning.source import ModelSource
from workers.storage.bucket import Bucket
from workers.storage.store import Store


class Output(ABC):
    """The run's files have paths below `partial`, and `store` reads them."""

    store: Store
    journal: JournalFile
    scratch: Path  # a folder on this node, with a random name
    place: str  # of the unfinished run, for messages
    bucket: Bucket | None = None

    def __init__(self, partial: Path) -> None:
        self.partial = partial
        self.state = partial / STATE
        self.activations = self.state / "activations"
        self.guidance = self.state / "guidance"
        self.log = partial / LOG
        self.has_stale_activations = False  # they are another job's, and are yet to be dropped

    @abstractmethod
    def set_source(self, source: ModelSource) -> None:
        """Refuse an output that holds the model."""

    @abstractmethod
    def claimed(self) -> AbstractContextManager[None]:
        """Keep other runs out."""

    @abstractmethod
    def spare_bytes(self, nbytes: int, keeps_shards: bool = False) -> float:
        """The room that an export of `nbytes` would leave, with or beside the shards so far."""

    @abstractmethod
    def require_space(self, nbytes: int) -> None:
        """Refuse an export that cannot fit."""

    @abstractmethod
    def open_inbox(self) -> Path:
        """Where a new set of workers writes. What earlier ones still write is never used."""

    @abstractmethod
    def adopt(self, file: str, folder: Path | None = None) -> None:
        """Take a worker's finished file into the export, durably, or into another folder."""

    @abstractmethod
    def reject(self, pattern: str) -> None:
        """These files of the workers' will not be adopted."""

    @abstractmethod
    def size_of(self, path: Path) -> int | None:
        """None if it is no plain file. Raises `OSError` if there is nothing."""

    @abstractmethod
    def discard(self, files: Iterable[str]) -> None:
        """Remove shards that later ones have replaced in the journal."""

    @abstractmethod
    def record(self, names: Iterable[str]) -> None:
        """Note that these files in `partial` are ours, before they are written."""

    @abstractmethod
    def clear(self, keep: set[str]) -> None:
        """Remove what an earlier attempt left unfinished."""

    @abstractmethod
    def begin_export(self, keep: set[str]) -> None:
        """Call before the config, the side files and the report are written beside these shards."""

    @abstractmethod
    def announce_replacement(self) -> None:
        """Say what is at the output that is no export's, and where it will be kept."""

    @abstractmethod
    def as_model(self, shards: Iterable[str]) -> ModelSource:
        """The export with these shards, before it is published."""

    @abstractmethod
    def publish(self) -> None:
        """Let loaders find the export, and remove the one that it replaces."""

    @abstractmethod
    def _delete_state(self, folder: Path) -> None:
        """Except for the files that the present workers have yet to hand over."""

    def save(self, path: Path, data: bytes) -> None:
        """Write a small file of the run's state."""
        self.store.put(path, [data], replaces=self.store.stat(path), durable=True)

    def drop_activations(self) -> None:
        self._delete_state(self.activations)
        self.has_stale_activations = False

    def drop_guidance(self) -> None:
        self._delete_state(self.guidance)
