"""A plan and an export's folder, both as the readers' faults need to know them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from compressed_tensors.quantization import QuantizationScheme

from workers.model.layout import Layout


@dataclass(frozen=True, kw_only=True)
class Export:
    """What decides whether a reader loads an export rightly."""

    model: Any  # with no weights
    layout: Layout
    schemes: list[QuantizationScheme]  # the config's groups
    sparse_format: str | None
    step_problems: list[str]  # transformers' with the other settings of the config
    projections: dict[str, dict[str, QuantizationScheme]]  # the quantized ones, by block and name
    experts: dict[str, QuantizationScheme | None]  # by module; None: they are only pruned
    compressed: Collection[str]  # the keys of the quantized and pruned weights
    is_packed: bool
    dtype: str  # of the dense weights
    head: QuantizationScheme | None
    cache_strategy: str | None  # None: the cache is not quantized
    interleaves_experts: bool  # wherever their scheme allows it
