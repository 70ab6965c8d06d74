"""What a visit to a block is asked for, and how its results are written."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from workers.checkpoint.shards import Shard
from workers.compress.packing import pack, unpacked
from workers.compress.solver import Solution, SolverSettings
from workers.errors import RunError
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
    solver: SolverSettings
    method: Literal["gptq", "rtn"]
    correction: bool
    storage: Storage  # "plain" is the rounded weights alone, without their scales
    folder: Path  # where committed shards lie, on the driver's node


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


@dataclass
class BlockResult:
    """One worker's share of a block's commit."""

    index: int
    shards: list[Shard] = field(default_factory=list)
    modules: list[ModuleRecord] = field(default_factory=list)


class BlockWriter:
    """Writes matrices as they are solved, so that a block of any size streams through."""

    def __init__(self, task: Task, block: BlockPlan, worker: Worker, part: str = "") -> None:
        self._task, self._timeline = task, worker.timeline
        self._shards = worker.outbox.writer(f"model-{block.index + 1:05d}{part}")
        self._result = BlockResult(block.index)

    def add(self, stem: str, solution: Solution, tokens: int, expert: int | None = None) -> None:
        quantized, task = solution.quantized, self._task
        with self._timeline.phase("write"):
            if task.storage == "packed":
                stored = pack(quantized, task.solver.grid)
            else:
                stored = unpacked(quantized)
            for suffix, tensor in stored.items():
                if suffix == "weight" or task.storage != "plain":
                    self._shards.add(f"{stem}.{suffix}", tensor)
        fell_back = task.method == "gptq" and solution.damping is None
        cause = (NO_SIGNAL if solution.idle else NO_FACTORS) if tokens else NO_TOKENS
        rows, columns = quantized.codes.shape
        record = ModuleRecord(
            name=stem,
            block=self._result.index,
            shape=(rows, columns),
            method="rtn" if solution.damping is None else "gptq",
            tokens=tokens,
            error=solution.error,
            damping=solution.damping,
            fallback=cause if fell_back else None,
            expert=expert,
            correction=solution.correction,
        )
        self._result.modules.append(record)

    def add_expert(
        self, layout: ExpertLayout, leaf: str, expert: int, solution: Solution, tokens: int
    ) -> None:
        bias = layout.read_bias(leaf, expert)
        for piece in layout.pieces(leaf, expert):
            self.add(piece.stem, solution.rows(piece.rows), tokens, expert)
            if bias is not None:
                self.copy(f"{piece.stem}.bias", bias[piece.rows])

    def copy(self, key: str, tensor: Tensor) -> None:
        with self._timeline.phase("write"):
            self._shards.add(key, tensor)

    def finish(self) -> BlockResult:
        with self._timeline.phase("write"):
            self._result.shards = self._shards.finish()
        return self._result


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
