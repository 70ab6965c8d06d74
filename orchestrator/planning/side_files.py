"""Which of the source's files an export gets a copy of, and why each other one stays out.

This is decided once, at the start, so that the copies are counted before there is any work to lose.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from orchestrator.planning import file_kinds as kinds
from orchestrator.planning.file_kinds import is_kind
from workers.errors import some
from workers.storage.checkpoint import Checkpoint

# They describe the source's weights. The export has its own, or they would mislead its loaders.
_REPLACED = (
    "config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "shardline-report.*",
    "shardline.log",
)
_SHARDS = ("*-of-[0-9]*", "pytorch_model*", "*.index.json")
_CREDENTIAL = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----|\b(hf_|gh[pos]_|sk-)(?![xX]{8})[A-Za-z0-9]{32,}"
    rb"|\b(AKIA|ASIA)[A-Z0-9]{16}\b|\b[A-Z_]*(TOKEN|SECRET|PASSWORD|_KEY)=[\"']?[\w/+-]{8,}"
)
_READ_BYTES = 1 << 20  # a larger file is not searched for credentials or for other files' names
_OTHER_WEIGHTS = "other weights"
_SECRET = "possible secrets"


@dataclass(frozen=True)
class SideFiles:
    copied: dict[str, int]  # sizes, by relative path
    left_out: dict[str, list[str]]  # relative paths, by reason; a folder's ends in a slash

    @property
    def nbytes(self) -> int:
        return sum(self.copied.values())

    @property
    def notices(self) -> list[str]:
        return [f"not copied, as {why}: {some(names, 12)}" for why, names in self.left_out.items()]


def sort_side_files(
    checkpoint: Checkpoint,
    remote: Mapping[str, int],
    data: Iterable[Path] = (),
    outputs: Iterable[Path] = (),
) -> SideFiles:
    """`remote` has the sizes of the Hub's files, which need not have been downloaded."""
    sorter = _Sorter(checkpoint, data, outputs)
    copied = {}
    left_out = defaultdict(list)
    for name, nbytes, reason in sorter.walk(remote):
        if reason is None:
            copied[name] = nbytes
        else:
            left_out[reason].append(name)
    return SideFiles(copied, dict(left_out))


class _Sorter:
    def __init__(
        self, checkpoint: Checkpoint, data: Iterable[Path], outputs: Iterable[Path]
    ) -> None:
        self._root = checkpoint.folder
        self._shards = {tensor.file for tensor in checkpoint.stored.values()}
        self._weight_bytes = sum(tensor.nbytes for tensor in checkpoint.stored.values())
        self._data = _identities(data)
        root = self._root.resolve()
        self._is_in_data = bool(_identities([root, *root.parents]) & self._data)
        self._outputs = _identities(outputs)

    def walk(
        self, remote: Mapping[str, int], prefix: str = "", above: Collection[Path] = ()
    ) -> Iterator[tuple[str, int, str | None]]:
        """Each file with its size and any reason to leave it out. Such a folder is not entered."""
        folder = self._root / prefix
        above = {*above, folder.resolve(), *folder.resolve().parents}
        for entry in sorted(self._entries(prefix, remote)):
            name = prefix + entry
            path = self._root / name
            if path in self._shards or is_kind(name, _REPLACED):
                continue
            if _identities([path]) & self._outputs:
                continue  # this job's own, which is no part of the source
            if name.endswith("/"):
                if reason := self._folder_reason(name, remote, above):
                    yield name, 0, reason
                else:
                    yield from self.walk(remote, name, above)
            elif name in remote or (os.path.isfile(path) and os.access(path, os.R_OK)):
                nbytes = remote[name] if name in remote else path.stat().st_size
                yield name, nbytes, self._file_reason(name, nbytes)
            else:
                yield name, 0, self._by_name(name) or "broken links or unreadable"

    def _entries(self, prefix: str, remote: Mapping[str, int]) -> set[str]:
        folder = self._root / prefix
        here = folder.iterdir() if folder.is_dir() else ()
        there = (name.removeprefix(prefix) for name in remote if name.startswith(prefix))
        return {
            *(f"{path.name}/" if os.path.isdir(path) else path.name for path in here),
            *("".join(name.partition("/")[:2]) for name in there),
        }

    def _by_name(self, name: str) -> str | None:
        if _identities([self._root / name]) & self._data:
            return "calibration or evaluation data"
        if is_kind(name, kinds.TRAINING_STATE):
            return "training state"
        if is_kind(name, kinds.OTHER_WEIGHTS):
            return _OTHER_WEIGHTS
        if is_kind(name, kinds.HIDDEN) and name != ".gitattributes":
            return "hidden, and so possibly secret"
        if is_kind(name, kinds.SECRETS) and not is_kind(name, kinds.LOADED):
            return _SECRET
        return None

    def _folder_reason(
        self, name: str, remote: Mapping[str, int], above: Collection[Path]
    ) -> str | None:
        path = self._root / name
        if reason := self._by_name(name):
            return reason
        if path.resolve() in above or (path.exists() and not os.access(path, os.R_OK | os.X_OK)):
            return "broken links or unreadable"
        inside = self._entries(name, remote)
        if inside & {".shardline/", "shardline-report.json"}:
            return "another export"
        is_model = inside & {"config.json", "adapter_config.json"} and any(
            is_kind(each, kinds.TENSORS) for each in inside
        )
        return "another model or an adapter" if is_model and not self._is_needed(name) else None

    def _file_reason(self, name: str, nbytes: int) -> str | None:
        path = self._root / name
        if reason := self._by_name(name):
            return reason
        # A loader would take these for the model. What only they hold is in the export's shards.
        if "/" not in name and is_kind(name, ("*.safetensors", *kinds.PICKLED_WEIGHTS)):
            return _OTHER_WEIGHTS
        if self._is_needed(name):
            return None
        # A smaller file of tensors is a head or a table that is used beside the model.
        is_large = is_kind(name, kinds.TENSORS) and nbytes > self._weight_bytes / 4
        if is_large or is_kind(path.name, _SHARDS):
            return _OTHER_WEIGHTS
        if is_kind(name, kinds.DATA) or (self._is_in_data and path.suffix != ".py"):
            return "data"
        if is_kind(path.resolve().name, (*kinds.SECRETS, *kinds.HIDDEN)):  # a link to one
            return _SECRET
        is_imported = path.suffix == ".py" and f" .{path.stem} " in self._references
        return _SECRET if not is_imported and _CREDENTIAL.search(_small(path)) else None

    def _is_needed(self, name: str) -> bool:
        """Loaders know it, or the model's configs or code name it."""
        folder, slash, _ = name.partition("/")
        # sentence-transformers keeps each of its modules in a folder.
        if slash and f'"{folder}"'.encode() in _small(self._root / "modules.json"):
            return True
        leaf = name.rpartition("/")[2]
        is_named = "." in leaf and re.search(rf"[\"'/]{re.escape(leaf)}[\"']", self._references)
        return bool(is_named) or is_kind(name, (*kinds.LOADED, *kinds.LEGAL))

    @cached_property
    def _references(self) -> str:
        # A trainer's script names its data, so only the code that loaders run is read.
        code = [path for path in self._root.glob("*.py") if is_kind(path.name, kinds.LOADED)]
        configs = [self._root / name for name in kinds.CONFIGS]
        return b"\n".join(map(_small, code + configs)).decode(errors="replace")


def _small(path: Path) -> bytes:
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return path.read_bytes() if is_readable and path.stat().st_size <= _READ_BYTES else b""


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """The same through any link or mount."""
    found = (path.stat() for path in paths if os.path.exists(path))
    return {(each.st_dev, each.st_ino) for each in found}
