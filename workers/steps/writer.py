"""Writing a block's results, and the record of how each matrix was solved."""

from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from workers.compress.bitmask import to_bitmask
from workers.compress.grid import Quantized
from workers.compress.inputs import Rounding
from workers.compress.packing import TensorsGrid
from workers.compress.problem import Solution, SolverSettings
from workers.compress.pruning import existing_mask, is_two_of_four, zero_share
from workers.context import WorkerContext
from workers.errors import InputError
from workers.model.expert_layout import ExpertLayout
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

    def add(
        self,
        stem: str,
        solution: Solution,
        tokens: int,
        expert: int | None = None,
        settings: SolverSettings | None = None,
        rounding: Rounding | None = None,
        source: Tensor | None = None,
    ) -> None:
        """`rounding` is that of the matrix's input, and `source` the weight it was solved from."""
        task = self._task
        settings = settings or task.solver
        structure = self._record(stem, solution, tokens, expert, settings, source)
        with self._timeline.phase("write"):
            stored = _stored(solution.quantized, settings, rounding, task.storage)
            if self._is_masked(settings) and task.sparse_format is not None:
                if task.sparse_format == "sparse-24-bitmask" and structure != "2:4":
                    raise InputError(f"{stem} is not 2:4 sparse, as sparse-24-bitmask needs")
                stored |= to_bitmask(stored.pop("weight"), task.sparse_format)
            for suffix, tensor in stored.items():
                self._add(f"{stem}.{suffix}", tensor)

    def add_expert(
        self,
        layout: ExpertLayout,
        leaf: str,
        expert: int,
        solution: Solution,
        tokens: int,
        settings: SolverSettings,
        rounding: Rounding | None,
        source: Tensor,
    ) -> None:
        bias = layout.read_bias(leaf, expert)
        if layout.spec.interleaved and can_interleave(settings.grid, settings.inputs is not None):
            self._add_interleaved(layout.pieces(leaf, expert)[0].stem, solution, settings, bias)
            for piece in layout.pieces(leaf, expert):
                part = solution.rows(piece.rows)
                self._record(piece.stem, part, tokens, expert, settings, source[piece.rows])
            return
        for piece in layout.pieces(leaf, expert):
            own = source[piece.rows]
            self.add(piece.stem, solution.rows(piece.rows), tokens, expert, settings, rounding, own)
            if bias is not None:
                self.copy(f"{piece.stem}.bias", bias[piece.rows])

    def copy_rest(self, checkpoint: Checkpoint, changed: dict[str, Tensor]) -> None:
        """The block's other tensors: those that are `changed` or new, and else the source's."""
        for key in dict.fromkeys([*self._plan.copied, *changed]):
            self.copy(key, changed[key] if key in changed else checkpoint.read(key))

    def copy(self, key: str, tensor: Tensor) -> None:
        with self._timeline.phase("write"):
            self._add(key, tensor)

    def finish(self) -> Future[BlockResult]:
        """The last shard is saved while the caller goes on."""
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

    def _record(
        self,
        stem: str,
        solution: Solution,
        tokens: int,
        expert: int | None,
        settings: SolverSettings,
        source: Tensor | None,
    ) -> str | None:
        """Add a matrix to the report. Returns the structure of its zeros, if it is sparse."""
        source_sparsity = sparsity = structure = None
        if source is not None and not solution.from_dense and existing_mask(source) is not None:
            source_sparsity = zero_share(source)
        if self._is_masked(settings) or settings.pruning or source_sparsity:
            dense = solution.quantized.dense()
            structure = "2:4" if is_two_of_four(dense) else "unstructured"
            sparsity = zero_share(dense)
        solved = solution.damping is not None
        method = "kept" if solution.kept else settings.method if solved else "rtn"
        cause = (NO_SIGNAL if solution.idle else NO_FACTORS) if tokens else NO_TOKENS
        pruning = settings.pruning.method if settings.pruning else None
        if settings.is_sparsegpt and not solved:
            pruning = "magnitude"
        unobserved = None
        if not tokens and not solved and settings.inputs and settings.inputs.is_observed:
            unobserved = "the activations' scale is a guess"
        elif not tokens and not solved and pruning == "wanda":
            unobserved = "pruned without statistics of its own"
        rows, columns = solution.quantized.codes.shape
        record = partial(
            ModuleRecord,
            name=stem,
            block=self._plan.index,
            shape=(rows, columns),
            method="none" if settings.grid is None else method,
            tokens=tokens,
            damping=solution.damping,
            fallback=cause if settings.needs.hessian and not (solved or solution.kept) else None,
            expert=expert,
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

    def _add_interleaved(
        self, stem: str, solution: Solution, settings: SolverSettings, bias: Tensor | None
    ) -> None:
        """The model's own matrix already has its rows in that order."""
        assert bias is not None
        with self._timeline.phase("write"):
            stored = _stored(solution.quantized, settings, None, self._task.storage)
            for suffix, tensor in (stored | {"bias": bias}).items():
                if key := interleaved_key(stem, suffix):
                    self._add(key, tensor)

    def _add(self, key: str, tensor: Tensor) -> None:
        self.shards.add(key, tensor)
        self._context.moved["to_disk"] += tensor.nbytes


def _stored(
    quantized: Quantized, settings: SolverSettings, rounding: Rounding | None, storage: Storage
) -> dict[str, Tensor]:
    if (grid := settings.grid) is None or storage == "plain":
        return {"weight": quantized.dense().to(quantized.scale.dtype)}
    if storage == "packed":
        stored = grid.pack(quantized)
    else:
        assert isinstance(grid, TensorsGrid), "only compressed-tensors has this form"
        stored = grid.dequantized(quantized)
    if rounding is not None:  # each projection of a fused layer has its own copy
        stored |= {f"input_{name}": each.clone() for name, each in rounding.static.items()}
        if storage == "unpacked" and "scale" in rounding.static:
            zero = torch.zeros(1, dtype=rounding.inputs.grid.code_dtype)
            stored.setdefault("input_zero_point", zero)
    return stored
