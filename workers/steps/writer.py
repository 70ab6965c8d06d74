"""Writing a block's results, and the record of how each matrix was solved."""

from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from workers.compress.bitmask import to_bitmask
from workers.compress.grid import Quantized
from workers.compress.packing import TensorsGrid
from workers.compress.problem import Solution, SolverSettings
from workers.compress.pruning import existing_mask, is_two_of_four, zero_share
from workers.context import WorkerContext
from workers.errors import InputError
from workers.model.expert_layout import ExpertLayout
from workers.model.pieces import Piece
from workers.model.targets import BlockPlan
from workers.protocol import (
    NO_FACTORS,
    NO_SIGNAL,
    NO_TOKENS,
    BlockResult,
    ModuleRecord,
    Storage,
    Task,
)
from workers.steps.solved import Solved
from workers.storage.checkpoint import Checkpoint
from workers.storage.interleaved import can_interleave, interleaved_key


class BlockWriter:
    """Writes each matrix as it is solved, so that a whole block's results are never held."""

    def __init__(self, task: Task, plan: BlockPlan, context: WorkerContext, part: str = "") -> None:
        self._task = task
        self._plan = plan
        self._context = context
        self._timeline = context.timeline
        self.shards = context.uploader.writer(f"model-{plan.index + 1:05d}{part}")
        # A record is complete once its error is known. Those are read with one sync, at the end.
        self._records: list[partial[ModuleRecord]] = []
        self._errors: list[Tensor] = []

    def add(self, solved: Solved, bias: Tensor | None = None) -> None:
        """Write each piece of a matrix, with its rows of the `bias`, and add it to the report."""
        layout = self._task.sparse_format if self._is_masked(solved.settings) else None
        for piece in solved.pieces:
            part = solved.solution.rows(piece.rows)
            structure = self._record(solved, piece, part)
            if layout == "sparse-24-bitmask" and structure != "2:4":
                raise InputError(f"{piece.stem} is not 2:4 sparse, as sparse-24-bitmask needs")
            with self._timeline.phase("write"):
                stored = _stored(part.quantized, solved, self._task.storage)
                if layout is not None:
                    stored |= to_bitmask(stored.pop("weight"), layout)
                if bias is not None:
                    stored["bias"] = bias[piece.rows]
                for suffix, tensor in stored.items():
                    self._add(f"{piece.stem}.{suffix}", tensor)

    def add_expert(self, layout: ExpertLayout, solved: Solved) -> None:
        """Write an expert's matrix and bias. For gpt-oss, gate and up may stay interleaved."""
        assert solved.expert is not None
        settings = solved.settings
        bias = layout.read_bias(solved.name, solved.expert)
        if not (layout.spec.interleaved and can_interleave(settings.grid, bool(settings.inputs))):
            self.add(solved, bias)
            return
        assert bias is not None
        with self._timeline.phase("write"):
            stored = _stored(solved.solution.quantized, solved, self._task.storage)
            for suffix, tensor in (stored | {"bias": bias}).items():
                if key := interleaved_key(solved.pieces[0].stem, suffix):
                    self._add(key, tensor)
        for piece in solved.pieces:
            self._record(solved, piece, solved.solution.rows(piece.rows))

    def copy_rest(self, checkpoint: Checkpoint, changed: dict[str, Tensor]) -> None:
        """Write the block's other tensors: the `changed` or new ones, and else the source's."""
        for key in dict.fromkeys([*self._plan.copied, *changed]):
            self.copy(key, changed[key] if key in changed else checkpoint.read(key))

    def copy(self, key: str, tensor: Tensor) -> None:
        with self._timeline.phase("write"):
            self._add(key, tensor)

    def finish(self) -> Future[BlockResult]:
        """Return the block's result, whose last shard is saved while the caller goes on."""
        with self._timeline.phase("write"):
            shards = self.shards.close()
        errors = torch.stack(self._errors).tolist() if self._errors else []
        modules = [make(error=error) for make, error in zip(self._records, errors, strict=True)]
        return self._context.uploader.after_writing(
            lambda: BlockResult(self._plan.index, shards.result(), modules)
        )

    def _is_masked(self, settings: SolverSettings) -> bool:
        task = self._task
        return task.sparse_format is not None and (bool(settings.pruning) or not task.prunes)

    def _record(self, solved: Solved, piece: Piece, solution: Solution) -> str | None:
        """Add a piece to the report. Returns the structure of its zeros, if it is sparse."""
        settings, tokens = solved.settings, solved.tokens
        source = None if solved.weight is None else solved.weight[piece.rows]
        source_sparsity = sparsity = structure = None
        if source is not None and not solution.from_dense and existing_mask(source) is not None:
            source_sparsity = zero_share(source)
        if self._is_masked(settings) or settings.pruning or source_sparsity:
            dense = solution.quantized.dense()
            structure = "2:4" if is_two_of_four(dense) else "unstructured"
            sparsity = zero_share(dense)
        factored = solution.damping is not None
        method = "kept" if solution.kept else settings.method if factored else "rtn"
        cause = (NO_SIGNAL if solution.idle else NO_FACTORS) if tokens else NO_TOKENS
        pruning = settings.pruning.method if settings.pruning else None
        if settings.is_sparsegpt and not factored:
            pruning = "magnitude"
        unobserved = None
        if not tokens and not factored and settings.inputs and settings.inputs.is_observed:
            unobserved = "the activations' scale is a guess"
        elif not tokens and not factored and pruning == "wanda":
            unobserved = "pruned without statistics of its own"
        rows, columns = solution.quantized.codes.shape
        record = partial(
            ModuleRecord,
            name=piece.stem,
            block=self._plan.index,
            shape=(rows, columns),
            method="none" if settings.grid is None else method,
            tokens=tokens,
            damping=solution.damping,
            fallback=cause if settings.needs.hessian and not (factored or solution.kept) else None,
            expert=solved.expert,
            correction=solution.correction,
            scheme=settings.label,
            pruning=pruning,
            sparsity=sparsity,
            source_sparsity=source_sparsity,
            structure=structure,
            unobserved=unobserved,
            tuned=solution.tuned,
        )
        self._records.append(record)
        self._errors.append(solution.error)
        return structure

    def _add(self, key: str, tensor: Tensor) -> None:
        self.shards.add(key, tensor)
        self._context.moved["to_disk"] += tensor.nbytes


def _stored(quantized: Quantized, solved: Solved, storage: Storage) -> dict[str, Tensor]:
    """The tensors that an export has for some rows of a matrix, by suffix."""
    if (grid := solved.settings.grid) is None or storage == "plain":
        return {"weight": quantized.dense().to(quantized.scale.dtype)}
    if storage == "packed":
        stored = grid.pack(quantized)
    else:
        assert isinstance(grid, TensorsGrid), "only compressed-tensors has this form"
        stored = grid.dequantized(quantized)
    if (rounding := solved.rounding) is not None:  # each piece has its own copy
        stored |= {f"input_{name}": each.clone() for name, each in rounding.static.items()}
        if storage == "unpacked" and "scale" in rounding.static:
            zero = torch.zeros(1, dtype=rounding.inputs.grid.code_dtype)
            stored.setdefault("input_zero_point", zero)
    return stored
