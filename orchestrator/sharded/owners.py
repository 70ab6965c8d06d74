"""The driver's calls to the owners of a model's blocks, and its record of what they hold."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orchestrator.cluster.pool import WorkerPool
from orchestrator.export.weights_map import GlobalWeightsMap, OnWorker
from orchestrator.planning.model_info import ModelInfo
from orchestrator.sharded.errors import block_error
from workers.errors import InputError, RunError, WorkerLost
from workers.model.float32 import float32_keys
from workers.owner.changes import Manifest
from workers.owner.role import Failure, Owner
from workers.runtime.call import Call, Result
from workers.storage.decode import DecodedTensor


class Owners(Mapping[str, Tensor]):
    """As a mapping, it is the model's current weights under the checkpoint's names."""

    def __init__(
        self,
        pool: WorkerPool,
        model_info: ModelInfo,
        dtype: torch.dtype | None,
        scratch_dir: Path | None,
    ) -> None:
        self.pool = pool
        self.scratch_dir = scratch_dir
        self.model_info = model_info
        self._dtype = dtype
        self._float32 = float32_keys(model_info.model, model_info.layout, dtype) if dtype else ()
        self.blocks = model_info.traits.blocks
        self.manifests: dict[int, Manifest] = {}
        self._weights: GlobalWeightsMap | None = None
        self._ended: str | None = None
        self.listing = model_info.listing()  # the version of the source that the blocks are of
        pool.serve(self.listing)
        self._role = pool.assign(Owner)(model_info.spec(dtype or model_info.checkpoint.dtype))

    def end(self) -> None:
        self._ended = "this ShardedModel is closed"

    @contextmanager
    def alive(self) -> Iterator[None]:
        """Fail once an owner is lost: the source's weights must not stand in for its changes."""
        if self._ended is not None:
            raise RunError(self._ended)
        try:
            yield
        except WorkerLost as error:
            self._ended = f"{error} Its blocks' changes are lost, so this model cannot be used"
            raise WorkerLost(self._ended) from None

    def ask(self, calls: Mapping[int, Call[Owner, Result]]) -> dict[int, Result]:
        """Call the owners of these blocks. The first failure is raised once all have answered."""
        role = self._role
        with self.alive():
            tickets = [role.submit(at % role.size, Owner.attempt, calls[at]) for at in calls]
            answers = role.gather(tickets)
        results = {}
        for index, answer in zip(calls, answers, strict=True):
            if isinstance(answer, Failure):
                self.weights(fresh=True)  # if a neighbour's death is the cause, say so
                raise self._error(calls[index], index, answer)
            results[index] = answer
        return results

    def ask_one(self, index: int, call: Call[Owner, Result]) -> Result:
        return self.ask({index: call})[index]

    def forget(self, tag: str) -> None:
        with self.alive():
            self._role.call_all(Owner.forget, tag)

    def rounds(self) -> Iterator[range]:
        """Block indices in batches of one block per worker."""
        indices = range(len(self.blocks))
        return (indices[start : start + self.pool.size] for start in indices[:: self.pool.size])

    def expect_changes(self) -> None:
        self._weights = None

    def weights(self, fresh: bool = False) -> GlobalWeightsMap:
        with self.alive():
            if self._weights is None or fresh:
                parts = self._role.call_all(Owner.manifests)
                self.manifests = {index: each for part in parts for index, each in part.items()}
                self._weights = self.new_map()
        return self._weights

    def new_map(self) -> GlobalWeightsMap:
        weights = GlobalWeightsMap(self.model_info.checkpoint, self._dtype, self._float32)
        for index, manifest in self.manifests.items():
            weights.drop(manifest.deleted)
            for key, info in manifest.held.items():
                read = partial(self.ask_one, index, Call(Owner.read, index, key))
                weights.places[key] = OnWorker(info.shape, info.dtype, read)
        return weights

    def _error(self, call: Call[Owner, Any], index: int, failure: Failure) -> Exception:
        if call.name == Owner.write.__name__ and failure.kind in (InputError, RunError):
            return failure.kind(failure.message)
        if index >= len(self.blocks):
            return block_error(failure, None, "after the last block")
        return block_error(failure, index, f"in block {index} ({self.blocks[index]})")

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.weights()[name]
        place = self.weights().places[name]
        if not isinstance(place, OnWorker):
            self.listing.require_unchanged(
                place.parts if isinstance(place, DecodedTensor) else [place]
            )
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self.weights()

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights())

    def __len__(self) -> int:
        return len(self.weights())
