"""A source checkpoint: the disk tier of every worker's weights map."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from workers.errors import InputError
from workers.storage.decode import DecodedTensor, dense_view, encoded
from workers.storage.encoded import Encoded
from workers.storage.headers import StoredTensor, read_folder, read_json, refuse_native_format

Tensors = dict[str, StoredTensor | DecodedTensor]
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_COMPARED_BYTES = 64 << 20
# What an export's config may have for transformers alone; `planning.export_config` says why.
TRANSFORMERS_WEIGHTS = "transformers_weights"
TRANSFORMERS_GROUP = "group_for_transformers"


class CheckpointView(ABC):
    """Changes a model as it is read, with no pass of its own. It is pickled to each worker."""

    drops_because: ClassVar[str] = ""  # the report's reason for the tensors that it leaves out

    @property
    @abstractmethod
    def identity(self) -> Any:
        """JSON that tells this view from another that the same recipe could have made."""

    @abstractmethod
    def tensors(self, source: Tensors) -> Tensors:
        """Return the dense tensors as they are seen through this view. It reads none of them."""

    def config(self, source: dict[str, Any]) -> dict[str, Any]:
        """Return the model's config as it is seen through this view, and leave `source` alone."""
        return source

    def name_of(self, key: str) -> str | None:
        """Return a tensor's name in this view, or None if it is left out."""
        return key


class Checkpoint:
    """Tensors under the source's own names, with quantized ones decoded as they are read."""

    views: Sequence[CheckpointView] = ()

    def __init__(
        self,
        folder: Path,
        decoded: torch.dtype | None = None,
        stored: dict[str, StoredTensor] | None = None,
        views: Sequence[CheckpointView] = (),
    ) -> None:
        """Open a checkpoint by its config and headers.

        Args:
            folder: The folder that holds config.json.
            decoded: The type of quantized weights once decoded; by default that of the others.
            stored: The stored tensors, if their files are not all in the folder.
            views: Changes to the model, each applied to the result of the one before.
        """
        self.folder = folder
        self.views = views
        if not (folder / "config.json").exists():
            refuse_native_format(folder)
            raise InputError(f"{folder} is not a transformers checkpoint: it has no config.json")
        self.config = read_json(folder / "config.json")
        self.stored = read_folder(folder) if stored is None else stored
        self.quantization = take_quantization_config(self.config)
        self._refuse_modelopt()
        self.dtype = self._dense_dtype()
        self.tensors = dense_view(self.stored, self.quantization, decoded or self.dtype)
        for view in views:
            self.config = view.config(self.config)
            self.tensors = view.tensors(self.tensors)
        # These keep their names when a layout stacks the experts of `tensors`.
        self.decoded = {k: v for k, v in self.tensors.items() if isinstance(v, DecodedTensor)}

    def read(self, name: str, rows: range | None = None) -> Tensor:
        return self.tensors[name].read(rows)

    def encoded(self, name: str, rows: range | None = None) -> Encoded:
        return encoded(self.tensors[name], rows)

    def equal(self, first: str, second: str) -> bool:
        a = self.tensors[first]
        b = self.tensors[second]
        if a.shape != b.shape or not a.shape:
            return False
        return all(torch.equal(a.read(rows), b.read(rows)) for rows in a.bands(_COMPARED_BYTES))

    def _refuse_modelopt(self) -> None:
        """Its older versions describe the format only in a file of their own."""
        settings = self.quantization or {}
        method = str(settings.get("quant_method") or "")
        is_described = "quant_algo" in settings or (self.folder / "hf_quant_config.json").exists()
        has_scales = any(name.endswith("weight_scale") for name in self.stored)
        if method.startswith("modelopt") or (not method and is_described and has_scales):
            raise InputError(
                f"{self.folder} is quantized in NVIDIA ModelOpt's format, which cannot be decoded. "
                "Start from the model that it was made from; vLLM serves this one as it is"
            )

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
    config.pop("expert_dtype", None)  # DeepSeek-V4 has this one outside the others
    config.pop(TRANSFORMERS_WEIGHTS, None)
    found = [config.pop(key, None) for key in ("quantization_config", "compression_config")]
    for settings in found:
        if isinstance(settings, dict) and isinstance(groups := settings.get("config_groups"), dict):
            groups.pop(TRANSFORMERS_GROUP, None)
    found += [take_quantization_config(v) for v in config.values() if isinstance(v, dict)]
    return next((settings for settings in found if settings), None)
