"""What the driver tells a worker about a block: its projections and experts, and their names."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from workers.compress.problem import SolverSettings
from workers.compress.smoothing import SmoothingSettings
from workers.errors import InputError
from workers.formats.encodings import Fill, fill_on_host
from workers.model.experts import ExpertsSpec
from workers.model.layout import PIECES, Layout, Piece, equal_pieces, joined_keys


class ExpertLayout:
    """How a module's experts are stored in the checkpoint, and what they are called in an export.

    It reads any range of experts without the others, as `[experts, out, in]`.
    """

    def __init__(self, spec: ExpertsSpec, layout: Layout) -> None:
        self.spec = spec
        self._layout = layout
        self._origins = {leaf: layout.origins[f"{spec.name}.{leaf}"] for leaf in spec.leaves}
        # The stored stacks behind each of the model's: gate and up may be apart.
        self._stacks = {
            leaf: joined_keys(layout, f"{spec.name}.{leaf}") or origin.keys[:1]
            for leaf, origin in self._origins.items()
        }
        self._flipped = {leaf: self._is_flipped(leaf) for leaf in spec.leaves}

    @property
    def keys(self) -> list[str]:
        """The checkpoint's tensors that an export of these experts replaces."""
        biases = [self._layout.key_of(f"{self.spec.name}.{leaf}_bias") for leaf in self.spec.leaves]
        weights = [key for origin in self._origins.values() for key in origin.keys]
        return weights + [key for key in biases if key is not None]

    @property
    def dtype(self) -> torch.dtype:
        return self._layout.checkpoint.tensors[self.keys[0]].dtype

    @property
    def unread(self) -> range:
        """Identity experts for which transformers has saved a first matrix, and wants it back."""
        return range(self.spec.count, self._stored_count(self.spec.up))

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The shape of each piece, by its name in an export."""
        found: dict[str, tuple[int, int]] = {}
        for leaf in self.spec.leaves:
            rows, columns = self.spec.shape(leaf)
            for expert in range(self._stored_count(leaf)):
                pieces = self.pieces(leaf, expert)
                found |= {piece.stem: (rows // len(pieces), columns) for piece in pieces}
        return found

    @property
    def transformers_reads_pieces(self) -> bool:
        return self._layout.expert_leaves(f"{self.spec.name}.down_proj") is not None

    def read_into(self, leaf: str, experts: range, out: Tensor) -> None:
        fill_on_host(self.fills(leaf, experts, out))

    def fills(self, leaf: str, experts: range, out: Tensor) -> list[Fill]:
        """Return views of `out`, on any device, each with the stored bytes of one matrix."""
        origin = self._origins[leaf]
        encoded = self._layout.checkpoint.encoded
        parts = origin.per_expert
        found: list[Fill] = []
        for matrix, expert in zip(out, experts, strict=True):
            matrix = matrix.T if self._flipped[leaf] else matrix
            if parts is None:
                stored = [encoded(key, range(expert, expert + 1)) for key in self._stacks[leaf]]
            else:
                stored = [encoded(keys[expert]) for keys in parts]
            found += zip(matrix.chunk(len(stored)), stored, strict=True)
        return found

    def read_bias(self, leaf: str, expert: int) -> Tensor | None:
        key = self._layout.key_of(f"{self.spec.name}.{leaf}_bias")
        if key is None:
            return None
        return self._layout.checkpoint.read(key, range(expert, expert + 1))[0]

    def pieces(self, leaf: str, expert: int) -> list[Piece]:
        origin = self._origins[leaf]
        if origin.per_expert is not None:
            stems = [keys[expert].removesuffix(".weight") for keys in origin.per_expert]
        else:  # stacked on disk: loaders take quantized experts only one matrix at a time
            parent = origin.keys[0].removesuffix(".weight").rpartition(".")[0]
            parent = parent if parent.endswith("experts") else f"{parent}.experts"
            names = self._layout.expert_leaves(f"{self.spec.name}.{leaf}") or PIECES[leaf]
            stems = [f"{parent}.{expert}.{name}" for name in names]
        if len(stems) == 2 and self.spec.interleaved:
            return [Piece(stem, slice(start, None, 2)) for start, stem in enumerate(stems)]
        return equal_pieces(stems, self.spec.shape(leaf)[0])

    def _stored_count(self, leaf: str) -> int:
        return self._layout.shapes[f"{self.spec.name}.{leaf}"][0]

    def _is_flipped(self, leaf: str) -> bool:
        """Return whether the stored matrices are [in, out]. It refuses what it cannot tell."""
        spec = self.spec
        origin = self._origins[leaf]
        name = f"{spec.name}.{leaf}"
        tensors = self._layout.checkpoint.tensors
        if (parts := origin.per_expert) is not None:
            rows, columns = self._layout.shapes[name][1:]
            shapes = {tensors[key].shape for keys in parts for key in keys}
            counts = {len(keys) for keys in parts}
            if counts != {self._stored_count(leaf)} or shapes != {(rows // len(parts), columns)}:
                raise InputError(f"the checkpoint's matrices for {name} do not match its config")
            return spec.transposed
        stored = tensors[origin.keys[0]].shape
        flipped = spec.transposed
        if (stacks := len(self._stacks[leaf])) > 1:
            stored = (stored[0], stacks * stored[1], *stored[2:])
        for step in origin.operations if stacks == 1 else ():
            if type(step).__name__ != "Transpose" or {step.dim0, step.dim1} != {1, 2}:
                raise InputError(
                    f"{name} is converted by {type(step).__name__} as it loads, so its experts "
                    "cannot be read one by one"
                )
            flipped ^= not (step.check_dims and stored == self._layout.shapes[name])
        if stored != (self._stored_count(leaf), *spec.shape(leaf)[:: -1 if flipped else 1]):
            raise InputError(f"{origin.keys[0]} has shape {stored}, which its config does not give")
        return flipped


@dataclass(frozen=True)
class Projection:
    """A Linear layer that is to be quantized or pruned."""

    name: str  # of the module in memory
    stem: str  # of its tensors in the checkpoint and the export
    shape: tuple[int, int]
    dtype: torch.dtype
    fused: str | None = None  # the first of the projections that are served as one layer with it
    joined: tuple[str, ...] = ()  # all its stems, if loading joins several matrices into it

    @property
    def pieces(self) -> list[Piece]:
        """Its matrices in the checkpoint and the export."""
        return equal_pieces(list(self.joined or [self.stem]), self.shape[0])

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        rows, columns = self.shape
        return {piece.stem: (rows // len(self.pieces), columns) for piece in self.pieces}

    @property
    def layer(self) -> str:
        return self.fused or self.name


@dataclass(frozen=True)
class SmoothingMapping:
    """A norm or projection whose channels can be divided, if its readers' are multiplied."""

    source: str
    rows: tuple[int, ...]  # of the source, for each column of the readers
    readers: tuple[str, ...]  # projections, routers and modules of experts
    watched: str  # the reader whose input is observed
    offset: float | None = None  # a norm multiplies by this plus its weight; None: a projection


@dataclass(frozen=True)
class BlockPlan:
    """What becomes of each of a block's tensors."""

    index: int
    name: str
    projections: tuple[Projection, ...] = ()  # to quantize or prune
    experts: tuple[ExpertsSpec, ...] = ()  # to quantize or prune
    copied: tuple[str, ...] = ()  # the block's other tensors, by their names in the checkpoint
    replaced: tuple[str, ...] = ()  # the checkpoint's tensors that the compressed ones stand for
    solvers: Mapping[str, SolverSettings] = field(default_factory=dict)  # by module name
    smoothing: SmoothingSettings | None = None
    mappings: tuple[SmoothingMapping, ...] = ()
    smoothed_experts: tuple[str, ...] = ()  # modules whose experts are each smoothed inside
