"""A source checkpoint: the disk tier of every worker's weights map."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workers.errors import InputError
from workers.storage.decode import dense_view, encoded
from workers.storage.encoded import Encoded
from workers.storage.headers import StoredTensor, read_folder, read_json

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_COMPARED_BYTES = 64 << 20


class Checkpoint:
    """Tensors under the source's own names, with quantized ones decoded as they are read."""

    def __init__(
        self,
        folder: Path,
        decoded: torch.dtype | None = None,
        stored: dict[str, StoredTensor] | None = None,
    ) -> None:
        """`stored` gives the tensors, if their files are not all in the folder."""
        self.folder = folder
        if not (folder / "config.json").exists():
            raise InputError(f"{folder} is not a transformers checkpoint: it has no config.json")
        self.config = read_json(folder / "config.json")
        self.stored = read_folder(folder) if stored is None else stored
        self.quantization = take_quantization_config(self.config)
        self.dtype = self._dense_dtype()
        self.tensors = dense_view(self.stored, self.quantization, decoded or self.dtype)

    def read(self, name: str, rows: range | None = None) -> Tensor:
        return self.tensors[name].read(rows)

    def encoded(self, name: str, rows: range | None = None) -> Encoded:
        return encoded(self.tensors[name], rows)

    def equal(self, first: str, second: str) -> bool:
        a = self.tensors[first]
        b = self.tensors[second]
        if a.shape != b.shape or not a.shape:
            return False
        rows = range(a.shape[0])
        step = max(1, _COMPARED_BYTES * len(rows) // max(a.nbytes, 1))
        pieces = (rows[start : start + step] for start in rows[::step])
        return all(torch.equal(a.read(piece), b.read(piece)) for piece in pieces)

    def _dense_dtype(self) -> torch.dtype:
        """The float type that most of the unquantized weights have."""
        counts: Counter[torch.dtype] = Counter()
        for name, tensor in self.stored.items():
            if tensor.dtype in _FLOATS and "scale" not in name.rpartition(".")[2]:
                counts[tensor.dtype] += tensor.numel
        if not counts:
            raise InputError(f"{self.folder} holds no floating-point weights")
        return counts.most_common(1)[0][0]


def take_quantization_config(config: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the quantization settings from a model's config, at any depth, and return them."""
    found = [config.pop(key, None) for key in ("quantization_config", "compression_config")]
    found += [take_quantization_config(v) for v in config.values() if isinstance(v, dict)]
    return next((settings for settings in found if settings), None)
