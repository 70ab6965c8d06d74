"""Reading the source checkpoint on a worker, which may not share the driver's disk."""

import logging
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import torch

from workers.errors import RunError, SourceChanged
from workers.storage.checkpoint import Checkpoint
from workers.storage.driver_store import DriverStore
from workers.storage.durable import Stamp, checksum, require_unchanged, stamp_of
from workers.storage.encoded import Part
from workers.storage.file_server import PIECE_BYTES, FileClient, FileService
from workers.storage.headers import INDEX, StoredTensor
from workers.storage.hub import HubRepo
from workers.storage.range_cache import RangeCache
from workers.storage.store import DISK, ReadOnlyStore

log = logging.getLogger("shardline.worker")


@dataclass(frozen=True)
class Listing:
    """All that a worker needs to open a checkpoint that it may be unable to see."""

    folder: Path  # on the driver's node
    stored: dict[str, StoredTensor]
    stamps: dict[Path, Stamp | None]  # None: not downloaded there
    code: dict[Path, bytes]  # the config, and the model's own Python files
    repo: HubRepo | None

    @staticmethod
    def of(checkpoint: Checkpoint, repo: HubRepo | None) -> "Listing":
        folder = checkpoint.folder
        stored = {name: replace(each, store=DISK) for name, each in checkpoint.stored.items()}
        custom = folder.glob("*.py") if "auto_map" in checkpoint.config else ()
        code = {path: path.read_bytes() for path in (folder / "config.json", *custom)}
        paths = {*code, *(tensor.file for tensor in stored.values())}
        return Listing(folder, stored, {path: stamp_of(path) for path in paths}, code, repo)

    def name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def require_unchanged(self, tensors: Iterable[StoredTensor] | None = None) -> None:
        """All of the files, or those of these tensors."""
        for path in self.stamps if tensors is None else {tensor.file for tensor in tensors}:
            require_unchanged(path, self.stamps[path])


class HubStore(ReadOnlyStore):
    """A snapshot folder whose missing files are read by range, for their headers."""

    def __init__(self, folder: Path, repo: HubRepo) -> None:
        self._folder = folder
        self._repo = repo
        self._sizes: dict[Path, int | None] = {}

    def stat(self, path: Path) -> Stamp | None:
        index = self._folder / INDEX
        unlisted = (
            path.stem == "model" and index.exists() and f'"{path.name}"' not in index.read_text()
        )
        if path.exists() or path.suffix != ".safetensors" or unlisted:
            return DISK.stat(path)
        if path not in self._sizes:
            self._sizes[path] = self._repo.size(self._name(path))
        size = self._sizes[path]
        return None if size is None else Stamp(size, 0, 0)  # a commit's files have one version

    def read_into(self, path: Path, offset: int, out: memoryview) -> int:
        if not len(out):
            return 0
        if path.exists():
            return DISK.read_into(path, offset, out)
        data = self._repo.read(self._name(path), offset, len(out))
        out[: len(data)] = data
        return len(data)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


@dataclass(frozen=True)
class _Route:
    kind: str  # "local", "hub" or "driver"
    path: Path
    stamp: Stamp | None = None  # the one version that may be read


class SourceReader(ReadOnlyStore):
    """Each file comes from a local copy that matches, else the Hub, else the driver's node.

    The route is chosen when a file is first read, so a worker fetches only the shards it needs.
    """

    def __init__(self, listing: Listing, file_client: FileClient | None, scratch: Path) -> None:
        self.listing = listing
        self._driver = None if file_client is None else DriverStore(file_client)
        self._scratch = scratch
        self.read_bytes: Counter[str] = Counter()
        self.is_downloading = False
        self._routes: dict[Path, _Route] = {}
        self._hub_answers = True
        self._cache: RangeCache | None = None
        self._lasting: RangeCache | None = None
        self._lock = threading.Lock()
        self._folder = self._code_folder()

    def checkpoint(self, decoded: torch.dtype | None = None) -> Checkpoint:
        stored = {name: replace(each, store=self) for name, each in self.listing.stored.items()}
        return Checkpoint(self._folder, decoded, stored)

    def stat(self, path: Path) -> Stamp | None:
        return self.listing.stamps.get(path)

    def read_into(self, path: Path, offset: int, out: memoryview) -> int:
        route = self._route(path)
        fetch = partial(self._fetch, route, offset)
        cache = self._cache or self._lasting
        if cache is None or route.kind != "driver":
            return fetch(out)
        return cache.read_into((route, offset, len(out)), out.cast("B"), fetch)

    def read_ahead(self, parts: list[Part], run: str) -> None:
        """Start fetching these, in order. Until `release`, nothing is fetched twice."""
        self._cache = RangeCache(self._scratch.parent, run)
        arguments = (self._cache, parts)
        threading.Thread(target=self._read_ahead, args=arguments, daemon=True).start()

    def keep_fetched(self, run: str) -> None:
        """Until `close`, no worker of this node fetches anything twice."""
        self._lasting = self._lasting or RangeCache(self._scratch.parent, run)

    def close(self) -> None:
        self.release()
        if self._lasting is not None:
            self._lasting.close()
        self._lasting = None

    def release(self) -> None:
        if self._cache is not None:
            self._cache.close()
        self._cache = None

    def local_copy(self, path: Path) -> Path:
        route = self._route(path)
        if route.kind != "driver":
            require_unchanged(route.path, route.stamp)
            return route.path
        copy = Path(tempfile.mkdtemp(dir=self._scratch)) / path.name
        piece = memoryview(bytearray(PIECE_BYTES))
        with copy.open("wb") as file:
            while got := self.read_into(path, file.tell(), piece):
                file.write(piece[:got])
        self._routes[path] = _Route("local", copy)
        return copy

    def _fetch(self, route: _Route, offset: int, out: memoryview) -> int:
        self.read_bytes[route.kind] += len(out)
        if route.kind == "driver":
            return self._driver_store(route.path).read_into(route.path, offset, out, route.stamp)
        try:
            return DISK.read_into(route.path, offset, out)
        finally:
            require_unchanged(route.path, route.stamp)

    def _read_ahead(self, cache: RangeCache, parts: list[Part]) -> None:
        with suppress(RunError, OSError):  # the read that needs the bytes raises it again
            for part in takewhile(lambda _: cache.has_room, parts):
                path = part.tensor.file
                offset = part.tensor.offset_of(part.rows)
                route = self._route(path)  # for the Hub, this is the download
                if offset is None:
                    continue
                if route.kind != "driver":
                    DISK.warm(route.path, offset, part.info.nbytes)
                elif (route, offset, part.info.nbytes) not in cache:
                    self.read_into(path, offset, memoryview(bytearray(part.info.nbytes)))

    def _route(self, path: Path) -> _Route:
        if path in self._routes:  # without the lock, which a download of another file may hold
            return self._routes[path]
        with self._lock:
            if path not in self._routes:
                found = self._local(path) or self._from_hub(path) or self._from_driver(path)
                self._routes[path] = found
        return self._routes[path]

    def _local(self, path: Path) -> _Route | None:
        ours = stamp_of(path)
        theirs = self.listing.stamps[path]
        if ours is None or (ours != theirs and self.listing.repo is not None):
            return None  # the Hub's client knows its own cache
        if ours == theirs or (
            theirs is not None
            and ours.size == theirs.size
            and self._driver_store(path).client.call(FileService.source_checksum, path, theirs)
            == checksum(path)
        ):
            return _Route("local", path, ours)
        log.warning("this node's %s differs from the driver's, which is used instead", path.name)
        return None

    def _from_hub(self, path: Path) -> _Route | None:
        if self.listing.repo is None or not self._hub_answers:
            return None
        self.is_downloading = True
        try:
            cached = self.listing.repo.download(self.listing.name(path))
            return _Route("hub", cached, stamp_of(cached))
        except RunError as error:
            if self._driver is None:
                raise
            log.warning("weights come through the driver's node, as this one %s", error)
            self._hub_answers = False
            return None
        finally:
            self.is_downloading = False

    def _from_driver(self, path: Path) -> _Route:
        stamp = self.listing.stamps[path]
        if stamp is None and self.listing.repo is not None:
            client = self._driver_store(path).client
            path, stamp = client.call(FileService.download, path)
        return _Route("driver", path, stamp)

    def _driver_store(self, path: Path) -> DriverStore:
        if self._driver is None:  # this is the driver's own process
            raise SourceChanged(f"{path} changed during the run")
        return self._driver

    def _code_folder(self) -> Path:
        listing = self.listing
        if all(stamp_of(path) == listing.stamps[path] for path in listing.code):
            return listing.folder
        # transformers names a model's own modules after their folder.
        folder = Path(tempfile.mkdtemp(dir=self._scratch)) / listing.folder.name
        folder.mkdir()
        for path, text in listing.code.items():
            (folder / path.name).write_bytes(text)
        return folder
