"""What a visit to a block is asked for, and how its results are written."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from workers.checkpoint.shards import Shard
from workers.checkpoint.source import Checkpoint
from workers.compress.bitmask import SparseFormat, to_bitmask
from workers.compress.grid import Quantized
from workers.compress.inputs import Rounding
from workers.compress.packing import pack, unpacked
from workers.compress.pruning import existing_mask, is_two_of_four, zero_share
from workers.compress.solver import Solution, SolverSettings
from workers.errors import InputError, RunError
from workers.model.expert_layout import ExpertLayout
from workers.model.local import ModelSpec
from workers.model.targets import BlockPlan
from workers.worker import Worker

NO_TOKENS = "no calibration token reached it"
NO_SIGNAL = "its input was always zero"
NO_FACTORS = "its Hessian could not be factored at any damping"
Storage = Literal["packed", "unpacked", "plain"]


@dataclass(frozen=True, kw_only=True)
class Task:
    model: ModelSpec
    solver: SolverSettings  # of the matrices for which a block's plan has none
    method: str  # of the recipe; each matrix's own is in its settings
    correction: bool
    storage: Storage  # "plain" is the rounded weights alone, without their scales
    folder: Path  # where committed shards lie, on the driver's node
    sparse_format: SparseFormat | None = None
    prunes: bool = False  # then only the pruned matrices take the sparse format


@dataclass(frozen=True, kw_only=True)
class ModuleRecord:
    name: str
    block: int
    shape: tuple[int, int]
    method: str
    tokens: int
    error: float
    damping: float | None
    fallback: str | None = None
    expert: int | None = None
    correction: float | None = None
    scheme: str | None = None
    pruning: str | None = None
    sparsity: float | None = None  # the share of zeros, if it was pruned or sparse before
    source_sparsity: float | None = None
    structure: str | None = None
    unobserved: str | None = None  # what was done for want of tokens, other than plain rounding


@dataclass
class BlockResult:
    """One worker's share of a block's commit."""

    index: int
    shards: list[Shard] = field(default_factory=list)
    modules: list[ModuleRecord] = field(default_factory=list)


class BlockWriter:
    """Writes matrices as they are solved, so that a block of any size streams through."""

    def __init__(self, task: Task, block: BlockPlan, worker: Worker, part: str = "") -> None:
        self._task, self._block, self._timeline = task, block, worker.timeline
        self._shards = worker.outbox.writer(f"model-{block.index + 1:05d}{part}")
        self._result = BlockResult(block.index)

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
        quantized, task, settings = solution.quantized, self._task, settings or self._task.solver
        record = _record(stem, self._result.index, solution, tokens, settings)
        if source is not None and existing_mask(source) is not None:
            record = replace(record, source_sparsity=zero_share(source))
        masked = task.sparse_format is not None and (bool(settings.pruning) or not task.prunes)
        if masked or settings.pruning or record.source_sparsity:
            dense = quantized.dense()
            structure = "2:4" if is_two_of_four(dense) else "unstructured"
            record = replace(record, sparsity=zero_share(dense), structure=structure)
        with self._timeline.phase("write"):
            stored = _stored(quantized, settings, rounding, task.storage)
            if masked and task.sparse_format is not None:
                if task.sparse_format == "sparse-24-bitmask" and record.structure != "2:4":
                    raise InputError(f"{stem} is not 2:4 sparse, as sparse-24-bitmask needs")
                stored |= to_bitmask(stored.pop("weight"), task.sparse_format)
            for suffix, tensor in stored.items():
                self._shards.add(f"{stem}.{suffix}", tensor)
        self._result.modules.append(replace(record, expert=expert))

    def add_expert(
        self,
        layout: ExpertLayout,
        leaf: str,
        expert: int,
        solution: Solution,
        tokens: int,
        settings: SolverSettings | None = None,
        rounding: Rounding | None = None,
        source: Tensor | None = None,
    ) -> None:
        bias = layout.read_bias(leaf, expert)
        for piece in layout.pieces(leaf, expert):
            own = None if source is None else source[piece.rows]
            self.add(piece.stem, solution.rows(piece.rows), tokens, expert, settings, rounding, own)
            if bias is not None:
                self.copy(f"{piece.stem}.bias", bias[piece.rows])

    def copy_rest(self, checkpoint: Checkpoint, changed: dict[str, Tensor]) -> None:
        """The block's other tensors: those that are `changed` or new, and else the source's."""
        for key in dict.fromkeys([*self._block.copied, *changed]):
            self.copy(key, changed[key] if key in changed else checkpoint.read(key))

    def copy(self, key: str, tensor: Tensor) -> None:
        with self._timeline.phase("write"):
            self._shards.add(key, tensor)

    def finish(self) -> BlockResult:
        with self._timeline.phase("write"):
            self._result.shards = self._shards.finish()
        return self._result


def _stored(
    quantized: Quantized, settings: SolverSettings, rounding: Rounding | None, storage: Storage
) -> dict[str, Tensor]:
    if (grid := settings.grid) is None or storage == "plain":
        return {"weight": quantized.dense().to(quantized.scale.dtype)}
    stored = pack(quantized, grid) if storage == "packed" else unpacked(quantized, grid)
    if rounding is not None:  # each projection of a fused layer has its own copy
        stored |= {f"input_{name}": each.clone() for name, each in rounding.static.items()}
        if storage == "unpacked" and "scale" in rounding.static:
            zero = torch.zeros(1, dtype=rounding.inputs.grid.code_dtype)
            stored.setdefault("input_zero_point", zero)
    return stored


def _record(
    stem: str, block: int, solution: Solution, tokens: int, settings: SolverSettings
) -> ModuleRecord:
    solved, unobserved = solution.damping is not None, None
    cause = (NO_SIGNAL if solution.idle else NO_FACTORS) if tokens else NO_TOKENS
    pruning = settings.pruning.method if settings.pruning else None
    if settings.is_sparsegpt and not solved:
        pruning = "magnitude"
    if not tokens and not solved and settings.inputs and settings.inputs.is_observed:
        unobserved = "the activations' scale is a guess"
    elif not tokens and not solved and pruning == "wanda":
        unobserved = "pruned without statistics of its own"
    rows, columns = solution.quantized.codes.shape
    return ModuleRecord(
        name=stem,
        block=block,
        shape=(rows, columns),
        method="none" if settings.grid is None else settings.method if solved else "rtn",
        tokens=tokens,
        error=solution.error,
        damping=solution.damping,
        fallback=cause if settings.needs.hessian and not solved else None,
        correction=solution.correction,
        scheme=settings.label,
        pruning=pruning,
        unobserved=unobserved,
    )


def require_finite_weight(weight: Tensor, name: str) -> None:
    if not is_finite(weight):
        raise RunError(f"the source's {name} holds NaN or infinity")


def require_finite_activations(values: Tensor, where: str, dtype: torch.dtype) -> None:
    if not is_finite(values):
        advice = "; try --dtype bfloat16 or float32" if dtype == torch.float16 else ""
        kind = str(dtype).removeprefix("torch.")
        raise RunError(f"the {kind} activations at {where} overflowed or are NaN{advice}")


def is_finite(tensor: Tensor) -> bool:
    # One pass and no mask: the extremes are NaN if any element is.
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())
