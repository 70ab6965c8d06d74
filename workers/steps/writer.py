"""Writing a block's results to shards, and the record of how each matrix was solved."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from workers.comm.group import Group
from workers.compress.grid import Quantized
from workers.compress.grids import TensorsGrid
from workers.compress.inputs import Rounding
from workers.compress.problem import Solution, SolverSettings
from workers.compress.pruning import existing_mask, is_two_of_four, zero_share
from workers.compress.tuning import Trainable
from workers.context import WorkerContext
from workers.errors import InputError
from workers.formats.encodings import can_interleave, interleaved_key, to_bitmask
from workers.formats.shards import SHARD_BYTES, ShardWriter
from workers.model.layout import ExpertLayout, Piece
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


@dataclass(frozen=True)
class Solved:
    """A projection, or one of an expert's two matrices, with its solution."""

    name: str  # of the projection's module, or of the expert's matrix, such as "down_proj"
    pieces: Sequence[Piece]  # the matrices that the export stores it as
    settings: SolverSettings
    solution: Solution
    rounding: Rounding | None = None  # of its input
    tokens: int = 0
    weight: Tensor | None = None  # that it was solved from
    expert: int | None = None

    @property
    def is_tunable(self) -> bool:
        return self.settings.is_gptq and not self.solution.kept

    def trainable(self) -> Trainable:
        assert self.settings.grid is not None and self.weight is not None
        masks = (existing_mask(self.weight[piece.rows]) for piece in self.pieces)
        is_sparse = self.settings.pruning is not None or any(mask is not None for mask in masks)
        return Trainable(self.solution.quantized, self.settings.grid, is_sparse)

    def tuned(self, quantized: Quantized, loss_ratio: float) -> "Solved":
        return replace(self, solution=replace(self.solution, quantized=quantized, tuned=loss_ratio))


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


def pool_small_shards(group: Group, shards: ShardWriter, first: int) -> None:
    """Send small results to a neighbour, so that a block has no tiny shard for each worker.

    The tensors are on the host by now, and travel from there.
    """
    channel = group.side_channel()
    writers = writers_of(group.all_gather(shards.nbytes), first)
    if (writer := writers[group.rank]) != group.rank:
        channel.send(shards.take_waiting(), writer)
    for rank in group.ranks:
        if writers[rank] == group.rank != rank:
            for name, tensor in channel.receive(rank).deserialize().items():
                shards.add(name, tensor)


def writers_of(nbytes: list[int], first: int) -> list[int]:
    """Choose who saves each rank's results: from `first` on, neighbours join if they fit a shard.

    Large results stay where they are, so that all members write and hash at once.
    """
    writers = list(range(len(nbytes)))
    writer = first
    room = 0
    for rank in writers[first:] + writers[:first]:
        if rank == first or nbytes[rank] > room:
            writer = rank
            room = SHARD_BYTES
        writers[rank] = writer
        room -= nbytes[rank]
    return writers


def _stored(quantized: Quantized, solved: Solved, storage: Storage) -> dict[str, Tensor]:
    """Return the tensors that an export has for some rows of a matrix, by suffix."""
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
