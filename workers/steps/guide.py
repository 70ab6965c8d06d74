"""What the sweep found for one block, read from its file as the steps ask for it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from workers.compress.guided import OutputTile
from workers.compress.hessian import from_stored
from workers.context import WorkerContext
from workers.errors import GuidanceLost
from workers.model.tokens import Masks, for_rows, is_by_token
from workers.protocol import Task
from workers.storage.saved import Stored, StoredTile, read_range


class Guide:
    """Reads a block's token weights and output factors. An unguided run has none."""

    def __init__(self, context: WorkerContext, task: Task, index: int) -> None:
        self._context = context
        self._folder = task.guidance_folder
        self._guidance = task.guidance.get(index)
        self._weights: dict[Stored, Tensor] = {}

    def weighting_of(self, name: str) -> Stored | None:
        """Where a module's token weights are stored, which is equal if two modules share them."""
        return self._guidance.token_weights.get(name) if self._guidance else None

    def by_token(self, name: str, masks: Masks) -> Tensor | None:
        """`[batch, tokens]`: what each token's input to a module is multiplied by."""
        if (stored := self.weighting_of(name)) is None or masks.places is None:
            return None
        if stored not in self._weights:
            self._weights[stored] = self._read(stored)
        return self._weights[stored][masks.places]

    def by_row(self, name: str, x: Tensor, masks: Masks) -> Tensor | None:
        """The same as a column, for the rows of `x` that count."""
        weights = self.by_token(name, masks)
        if weights is None or not is_by_token(x, *weights.shape):
            return None
        return for_rows(weights, x, masks.counted)

    def for_experts(self, name: str, x: Tensor, masks: Masks) -> Tensor | None:
        """The same for all rows of `x`. Experts that are not `routed` each get all tokens."""
        weights = self.by_token(name, masks)
        return None if weights is None else weights.flatten().repeat(len(x) // weights.numel())

    def tiles_of(self, names: Iterable[str]) -> list[StoredTile] | None:
        """The output tiles of modules' stacked rows: empty if one lacks them, None if unguided."""
        if self._guidance is None:
            return None
        found = [self._guidance.tiles.get(name, []) for name in names]
        return [tile for tiles in found for tile in tiles] if all(found) else []

    def load(self, tile: StoredTile) -> OutputTile:
        return OutputTile(from_stored(self._read(tile.triangle), tile.rows), tile.tokens)

    def _read(self, stored: Stored) -> Tensor:
        assert self._guidance is not None
        context = self._context
        with context.timeline.phase("load"):
            path = self._folder / self._guidance.file
            data = read_range(context.uploader.store, path, stored, GuidanceLost)
            context.moved["from_disk"] += stored.nbytes
            context.moved["to_device"] += stored.nbytes * (context.device.type != "cpu")
            return torch.frombuffer(data, dtype=torch.float32).to(context.device)
