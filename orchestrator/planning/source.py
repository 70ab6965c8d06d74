"""A model as the driver has it: a folder, whose larger files may be only on a server."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from workers.storage.origin import Origin
from workers.storage.remote_folder import RemoteFolder
from workers.storage.store import DISK, ReadOnlyStore


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    repo: Origin | None = None
    files: dict[str, int] = field(default_factory=dict)  # the sizes of all that its server listed
    may_be_unfinished: ClassVar[bool] = True  # its shards may come from a download that stopped

    @property
    def name(self) -> str:
        """What reports call the model: its name on the Hub, or its folder's without the path."""
        cached = self.folder.parent.parent.name
        is_snapshot = self.folder.parent.name == "snapshots" and cached.startswith("models--")
        return "/".join(cached.split("--")[1:]) if is_snapshot else self.folder.name

    @property
    def place(self) -> str:
        """What messages call it."""
        return str(self.folder) if self.repo is None else self.repo.name

    @property
    def notices(self) -> list[str]:
        return []

    def store(self) -> ReadOnlyStore:
        """It reads all of the model's files by their paths in the folder."""
        return DISK if self.repo is None else RemoteFolder(self.folder, self.repo, self.files)

    def provide(
        self, side_files: Collection[str], shards: Collection[str], on_cluster: bool
    ) -> list[str]:
        """Fetch what a job needs on this node. Returns notices."""
        return []
