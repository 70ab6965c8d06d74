"""Putting an export's last files into a bucket, so that it holds a loadable one at every moment.

All that is deleted or replaced there, outside the run's state, is known to be an export's own or
has first been copied aside.
"""

import itertools
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestrator.export.ownership import LOG, PAGE, REPORT, STATE, parse_report
from orchestrator.planning.file_kinds import LOADED, PICKLED_WEIGHTS, is_kind
from workers.errors import InputError, some
from workers.storage.bucket import UNIQUE_SHARD, Bucket, BucketObject, unique_mark
from workers.storage.checkpoint import TRANSFORMERS_WEIGHTS

_INDEX = "model.safetensors.index.json"
_CONFIG = "config.json"
_LEDGER = f"{STATE}/written.json"
_KEPT = f"{STATE}-kept-"
_REQUESTS = 16


class Publisher:
    def __init__(
        self,
        bucket: Bucket,
        overwrite: bool,
        require_lease: Callable[[], None],
        notice: Callable[[str], None],
    ) -> None:
        self._bucket = bucket
        self._root = bucket.root
        self._overwrite = overwrite
        self._require_lease = require_lease
        self._notice = notice
        self.loaded_shards: set[str] = set()  # those that a loader would read now

    def look(self) -> dict[str, BucketObject]:
        """Refuse a folder that must not be written. Returns all of its objects."""
        objects = self._bucket.objects()
        url = self._bucket.url
        self._files = {name for name in objects if not name.startswith((f"{STATE}/", _KEPT))}
        self._written = set(self._json(_LEDGER) or ()) if _LEDGER in objects else set()
        others = {name for name in self._files - self._written if not UNIQUE_SHARD.fullmatch(name)}
        if others and not self._overwrite:
            holds = ", and holds a finished export" if REPORT in others else ""
            raise InputError(
                f"{url} is not empty{holds}; choose another folder, or pass --overwrite"
            )
        self._report = parse_report(self._read(REPORT)) if REPORT in objects else {}
        shards = {each["file"]: each.get("nbytes") for each in self._report.get("shards", ())}
        self._own_shards = {name for name in others if shards.get(name) == objects[name].size}
        weights = [
            name
            for name in sorted(others - self._own_shards)
            if "/" not in name and is_kind(name, ("*.safetensors", *PICKLED_WEIGHTS))
        ]
        if weights:
            raise InputError(
                f"{url} holds weights that are not known to be an export's own ({some(weights)}), "
                "and a bucket cannot set them aside; remove them, or choose another folder"
            )
        indexes = (self._json(name) for name in self._files if name.endswith(".index.json"))
        maps = (each.get("weight_map") for each in indexes if isinstance(each, dict))
        self.loaded_shards = {
            str(f) for each in maps if isinstance(each, dict) for f in each.values()
        }
        return objects

    def publish(self) -> None:
        """The files are those in the local folder `bucket.root`."""
        self.look()
        paths = filter(Path.is_file, self._root.rglob("*"))
        files = {path.relative_to(self._root).as_posix() for path in paths}
        shards = {each["file"] for each in json.loads((self._root / REPORT).read_bytes())["shards"]}
        replaced = self._own_files()
        replaced |= self._set_aside(
            name for name in self._files - replaced if name in files or is_kind(name, LOADED)
        )
        passing_index = f"model-{unique_mark()}.safetensors.index.json"
        self._put(_LEDGER, json.dumps(sorted({*replaced, *files, passing_index})).encode())
        with ThreadPoolExecutor(_REQUESTS) as pool:
            list(pool.map(self._upload, files - {_INDEX, _CONFIG}))
        if _CONFIG in self._files:
            # The old config may not suit the new shards, so one put switches both.
            config = json.loads((self._root / _CONFIG).read_bytes())
            config.setdefault(TRANSFORMERS_WEIGHTS, passing_index)  # unless it is to be refused
            self._put(passing_index, (self._root / _INDEX).read_bytes())
            self._put(_CONFIG, json.dumps(config).encode())
        self._upload(_INDEX)
        self._upload(_CONFIG)
        self._require_lease()
        delete_all(self._bucket, {*replaced, passing_index} - files - shards)

    def _own_files(self) -> set[str]:
        """Those of earlier exports and attempts, as they were written."""
        own = self._written | self._own_shards | set(filter(UNIQUE_SHARD.fullmatch, self._files))
        if self._report:
            own |= {REPORT, PAGE, LOG}
        for each in self._report.get("files", ()):
            name = each["file"]
            if name in self._files - own and self._sha256(name) == each.get("sha256"):
                own.add(name)
        return own & self._files

    def _set_aside(self, names: Iterable[str]) -> set[str]:
        """Copy them into a hidden folder."""
        if not (names := sorted(names)):
            return set()
        taken = {name.partition("/")[0] for name in self._bucket.objects()}
        folder = next(name for n in itertools.count(1) if (name := f"{_KEPT}{n}") not in taken)
        for name in names:
            self._put(f"{folder}/{name}", self._read(name))
        self._notice(
            f"{self._bucket.url} had files that are not known to be an export's own, which are set "
            f"aside in its folder {folder}: {some(names)}"
        )
        return set(names)

    def _upload(self, name: str) -> None:
        self._put(name, (self._root / name).read_bytes())

    def _put(self, name: str, data: bytes) -> None:
        self._require_lease()
        path = self._root / name
        self._bucket.put(path, [data], replaces=self._bucket.stat(path))

    def _read(self, name: str) -> bytes:
        return self._bucket.read_all(self._root / name)

    def _sha256(self, name: str) -> str:
        return self._bucket.checksum(self._root / name)

    def _json(self, name: str) -> Any:
        with suppress(ValueError):
            return json.loads(self._read(name))
        return None


def finished_report(url: str) -> dict[str, Any]:
    """Empty unless the folder holds an export, and no run that has yet to end."""
    bucket = Bucket(url)
    objects = bucket.objects()
    if REPORT not in objects or any(name.startswith(f"{STATE}/journal/") for name in objects):
        return {}
    return parse_report(bucket.read_all(Path(REPORT)))


def delete_all(bucket: Bucket, names: Iterable[str]) -> None:
    with ThreadPoolExecutor(_REQUESTS) as pool:
        list(pool.map(bucket.delete, (bucket.root / name for name in names)))
