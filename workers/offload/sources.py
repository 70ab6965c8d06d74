"""Weights that are already stored somewhere, such as in a checkpoint. They are only read.

A device is sent the stored bytes, and decodes them itself.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from workers.errors import InputError, SourceChanged, some
from workers.offload.placeholder import is_valueless
from workers.runtime.copies import Copier, Transfer
from workers.runtime.tensor_info import TensorInfo
from workers.storage.durable import stamp_of
from workers.storage.encoded import Encoded, Fill, Part, fill_on_host
from workers.storage.headers import StoredTensor, read_header


class WeightSource(Protocol):
    def fills(self, key: str, out: Tensor) -> list[Fill]:
        """List views that cover `out`, each with the stored bytes that go there. It reads none."""


class Link(NamedTuple):
    """A weight in its source."""

    source: WeightSource
    info: TensorInfo
    name: str

    def fills(self, rows: range | None, out: Tensor) -> list[Fill]:
        """As `WeightSource.fills`, for the whole weight or a run of its first dimension."""
        if rows is None:
            return self.source.fills(self.name, out)
        if isinstance(self.source, CheckpointSource):
            return self.source.row_fills(self.name, rows, out)
        return rows_of_whole(partial(read_onto, None, self.source, self.name, self.info), rows, out)

    def upload(self, copier: Copier, rows: range | None = None) -> Transfer:
        """Start copying it a matrix at a time, so that reading overlaps with copying."""
        info = self.info.info_of(rows)
        out = copier.streams.empty(torch.empty(info.shape, dtype=info.dtype, device="meta"))
        for view, encoded in self.fills(rows, out):
            _fill_on_device(copier, view, encoded)
        return Transfer([out], copier.streams.mark("in"))


def read_onto(copier: Copier | None, source: WeightSource, key: str, info: TensorInfo) -> Tensor:
    """Read a weight for the kernels queued from now on: onto the copier's device, or the host."""
    if copier is not None:
        return copier.use(Link(source, info, key).upload(copier), "weights")[0]
    out = torch.empty(info.shape, dtype=info.dtype)
    fill_on_host(source.fills(key, out))
    return out


def _fill_on_device(copier: Copier, view: Tensor, encoded: Encoded) -> None:
    if not encoded.parts or encoded.nbytes > view.nbytes or encoded.is_stored_as(view):
        # Decode on the host if the device cannot, or if that leaves no more bytes to copy.
        staged = copier.buffer(TensorInfo.of(view))
        encoded.read_into(staged)
        copier.to_device([staged], into=[view])
        return
    buffers = [copier.buffer(part.info) for part in encoded.parts]
    for part, buffer in zip(encoded.parts, buffers, strict=True):
        part.read_into(buffer)
    # The stream that copies also decodes, and owns the temporaries, so nothing here needs an event.
    copier.streams.run("in", encoded.decode_into, view, *copier.to_device(buffers).tensors)


def rows_of_whole(read: Callable[[], Tensor], rows: range, out: Tensor) -> list[Fill]:
    """For a weight that can only be read whole."""
    return [(out, Encoded((), lambda: read()[rows.start : rows.stop]))]


class CheckpointSource(WeightSource):
    """A user's files, which stay the disk tier of a model for as long as it is dispatched."""

    def __init__(self, files: set[Path]) -> None:
        self._stamps = {file: stamp_of(file) for file in files}

    @abstractmethod
    def row_fills(self, key: str, rows: range, out: Tensor) -> list[Fill]:
        """As `fills`, for a run of the weight's first dimension."""

    @abstractmethod
    def prepare(self, model: nn.Module) -> None:
        """Refuse a model that these files cannot fill, and give it its buffers."""

    def is_packed(self, key: str) -> bool:
        return False

    def save(self, model: Any, folder: Path, *args: Any, **options: Any) -> Any:
        """The model's `save_pretrained`, for as long as it reads from these files."""
        self.refuse_own_folder(folder)
        return type(model).save_pretrained(model, folder, *args, **options)

    def refuse_own_folder(self, folder: Path) -> None:
        homes = {each.parent for file in self._stamps for each in (file, file.resolve())}
        if folder.resolve() in {home.resolve() for home in homes}:
            raise InputError(
                f"the model reads its weights from {folder}; save it in another folder"
            )

    def unchanged(self, fills: list[Fill]) -> list[Fill]:
        """These fills, if their files are still the ones whose headers were read."""
        files = {part.tensor.file for _, encoded in fills for part in encoded.parts}
        for file in files or self._stamps:
            if stamp_of(file) != self._stamps[file]:
                raise SourceChanged(
                    f"{file} was changed or removed, and an offloaded model reads its weights from "
                    "it; load the model again"
                )
        return fills


class Files(CheckpointSource):
    """Safetensors files that have a module's tensors under the module's own names."""

    def __init__(self, path: Path) -> None:
        path = path.expanduser().absolute()
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        if not files:
            raise InputError(f"{path} holds no .safetensors file")
        self._path = path
        self._tensors: dict[str, StoredTensor] = {}
        for file in files:
            found = read_header(file)
            if twice := sorted(found.keys() & self._tensors.keys()):
                other = self._tensors[twice[0]].file
                raise InputError(f"{file} and {other.name} both hold {twice[0]}; name one file")
            self._tensors |= found
        super().__init__(set(files))

    def prepare(self, model: nn.Module) -> None:
        names: dict[Tensor, list[str]] = {}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor):
                names.setdefault(tensor, []).append(name)
        stored = {
            tensor: next((self._tensors[name] for name in tied if name in self._tensors), None)
            for tensor, tied in names.items()
            if is_valueless(tensor) or not isinstance(tensor, nn.Parameter)
        }
        valueless = (*model.named_parameters(), *model.named_buffers())
        if absent := [
            n for n, each in valueless if is_valueless(each) and stored.get(each) is None
        ]:
            raise InputError(f"{self._path} has no value for {some(absent)}")
        found = {tensor: each for tensor, each in stored.items() if each is not None}
        for tensor, each in found.items():
            if each.shape != tensor.shape:
                raise InputError(
                    f"{each.name} has shape {each.shape} in {self._path} and "
                    f"{tuple(tensor.shape)} in the module"
                )
        for tensor, each in found.items():
            self._tensors |= dict.fromkeys(names[tensor], each)
            if not isinstance(tensor, nn.Parameter):
                value = each.read().to(tensor.dtype)
                for parent, _, leaf in (name.rpartition(".") for name in names[tensor]):
                    model.get_submodule(parent)._buffers[leaf] = value

    def fills(self, key: str, out: Tensor) -> list[Fill]:
        return self.unchanged([(out, Encoded((Part(self._tensors[key]),)))])

    def row_fills(self, key: str, rows: range, out: Tensor) -> list[Fill]:
        return self.unchanged([(out, Encoded((Part(self._tensors[key], rows),)))])
