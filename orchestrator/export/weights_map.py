"""The global weights map: where each tensor of a model is now."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from workers.runtime.tensor_info import TensorInfo
from workers.storage.checkpoint import Checkpoint
from workers.storage.decode import DecodedTensor
from workers.storage.headers import StoredTensor, read_headers
from workers.storage.shards import Shard
from workers.storage.store import ReadOnlyStore


@dataclass(frozen=True)
class OnWorker(TensorInfo):
    read: Callable[[], Tensor]


Place = StoredTensor | DecodedTensor | OnWorker


class GlobalWeightsMap(Mapping[str, Tensor]):
    """Names, as the checkpoint has them, to places: the source, a worker or a committed shard.

    A tensor is read only when it is asked for. With `dtype`, the source's weights come as that,
    except those that it keeps in a type of their own, and the `float32` ones.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype | None = None,
        float32: Collection[str] = (),
    ) -> None:
        self.checkpoint = checkpoint
        self.dtype = dtype
        self._float32 = float32
        self.places: dict[str, Place] = dict(checkpoint.tensors)
        self.shards: list[Shard] = []

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self.places.pop(name, None)

    def commit(self, folder: Path, shards: list[Shard], store: ReadOnlyStore) -> None:
        """Whatever these files hold now lives there."""
        for header in read_headers([folder / shard.file for shard in shards], store):
            self.places |= header
        self.shards += shards

    def in_source(self, name: str) -> bool:
        return self.places[name] is self.checkpoint.tensors.get(name)

    def info(self, name: str) -> TensorInfo:
        place = self.places[name]
        cast = self.in_source(name) and place.dtype == self.checkpoint.dtype
        wanted = torch.float32 if name in self._float32 else self.dtype
        return TensorInfo(place.shape, wanted if cast and wanted else place.dtype)

    def infos(self) -> dict[str, TensorInfo]:
        return {name: self.info(name) for name in self.places}

    @property
    def nbytes(self) -> int:
        return sum(self.info(name).nbytes for name in self.places)

    def __getitem__(self, name: str) -> Tensor:
        return self.places[name].read().to(self.info(name).dtype)

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)
