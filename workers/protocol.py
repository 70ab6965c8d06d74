"""What the driver asks of workers in a calibration, and what they answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from workers.compress.problem import SolverSettings
from workers.formats.encodings import SparseFormat
from workers.formats.shards import Shard
from workers.io.saved_state import Guidance
from workers.model.local import ModelSpec

# Why a matrix was rounded to nearest instead, for `ModuleRecord.fallback`.
NO_TOKENS = "no calibration token reached it"
NO_SIGNAL = "its input was always zero"
NO_FACTORS = "its Hessian could not be factored at any damping"
Storage = Literal["packed", "unpacked", "plain"]


@dataclass(frozen=True, kw_only=True)
class Task:
    """The settings that all blocks of a run share. The driver sends them to each worker."""

    model: ModelSpec
    solver: SolverSettings  # of the matrices for which a block's plan has none
    method: str  # of the recipe; each matrix's own is in its settings
    correction: bool
    storage: Storage  # "plain" is the rounded weights alone, without their scales
    folder: Path  # where committed shards lie, on the driver's node
    sparse_format: SparseFormat | None = None
    prunes: bool = False  # then only the pruned matrices take the sparse format
    device_activations: int = 0  # bytes that the weights and the solver leave free
    guidance: Mapping[int, Guidance] = field(default_factory=dict)  # by block
    guidance_folder: Path = Path()  # on the driver's node
    tune_steps: int = 0
    held_out: range = range(0)  # the micro-batches that tuning is judged on


@dataclass(frozen=True, kw_only=True)
class ModuleRecord:
    """How one matrix was compressed, as the journal and the report record it."""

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
    tuned: float | None = None  # the held-out loss after tuning, over that before


@dataclass
class BlockResult:
    """One worker's share of a block's commit."""

    index: int
    shards: list[Shard] = field(default_factory=list)
    modules: list[ModuleRecord] = field(default_factory=list)
