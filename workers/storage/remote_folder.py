"""A model's folder on the driver's node, whose missing files are read from their origin."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from workers.storage.durable import Stamp
from workers.storage.origin import Origin
from workers.storage.store import DISK, ReadOnlyStore

_INDEX = "model.safetensors.index.json"
_FIRST_BYTES = 1 << 16  # most headers are shorter, and then take one request
_MOST_HEADER = 100 << 20


class RemoteFolder(ReadOnlyStore):
    def __init__(
        self, folder: Path, origin: Origin, sizes: Mapping[str, int], headers: Path | None = None
    ) -> None:
        """`sizes` is empty if the origin has no listing. Headers are cached in that folder."""
        self._folder = folder
        self._origin = origin
        self._is_listed = bool(sizes)
        self._sizes: dict[str, int | None] = dict(sizes)
        self._headers = headers
        self._starts: dict[Path, bytes] = {}

    def stat(self, path: Path) -> Stamp | None:
        if path.exists():
            return DISK.stat(path)
        name = self._name(path)
        if not self._is_listed and name not in self._sizes and self._may_be_shard(path):
            self._sizes[name] = self._origin.size(name)
        size = self._sizes.get(name)
        return None if size is None else Stamp(size, 0, 0)  # an origin's files have one version

    def read_into(self, path: Path, offset: int, out: memoryview) -> int:
        if path.exists() or (stamp := self.stat(path)) is None:
            return DISK.read_into(path, offset, out)
        out = out.cast("B")[: max(stamp.size - offset, 0)]
        if path.suffix == ".safetensors" and offset <= 8:
            start = self._start(path, stamp.size)
            if offset + len(out) <= len(start):
                out[:] = start[offset : offset + len(out)]
                return len(out)
        self._origin.read_into(self._name(path), offset, out)
        return len(out)

    def _may_be_shard(self, path: Path) -> bool:
        index = self._folder / _INDEX
        if path.stem == "model" and index.exists() and f'"{path.name}"' not in index.read_text():
            return False
        return path.suffix == ".safetensors"

    def _start(self, path: Path, size: int) -> bytes:
        """The file's header, with the length that comes before it."""
        if path not in self._starts:
            self._starts[path] = self._cached(path) or self._fetch_start(path, size)
        return self._starts[path]

    def _cached(self, path: Path) -> bytes | None:
        with suppress(OSError):
            if self._headers is not None:
                start = (self._headers / self._name(path)).read_bytes()
                return start if len(start) == 8 + int.from_bytes(start[:8], "little") else None
        return None

    def _fetch_start(self, path: Path, size: int) -> bytes:
        start = self._fetch(path, 0, min(size, _FIRST_BYTES))
        end = 8 + int.from_bytes(start[:8], "little")
        if end > min(size, _MOST_HEADER):
            return start  # its reader says what is wrong with it
        start = start[:end] + self._fetch(path, len(start), max(end - len(start), 0))
        with suppress(OSError):  # a cache that cannot be written costs only requests
            if self._headers is not None:
                cached = self._headers / self._name(path)
                cached.parent.mkdir(parents=True, exist_ok=True)
                DISK.put(cached, [start], replaces=DISK.stat(cached))
        return start

    def _fetch(self, path: Path, offset: int, length: int) -> bytes:
        data = bytearray(length)
        self._origin.read_into(self._name(path), offset, memoryview(data))
        return bytes(data)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()
