"""A plan and an export's folder, both as vLLM's faults need to know them."""

from dataclasses import dataclass
from typing import Any

from compressed_tensors.quantization import QuantizationScheme


@dataclass(frozen=True, kw_only=True)
class ExportTraits:
    """What decides whether vLLM loads an export rightly."""

    model: Any  # with no weights
    schemes: list[QuantizationScheme]  # the config's groups
    sparse_format: str | None
    projections: dict[str, dict[str, QuantizationScheme]]  # the quantized ones, by block and name
    experts: dict[str, QuantizationScheme | None]  # by module; None: they are only pruned
    is_packed: bool
    dtype: str  # of the dense weights
    head: QuantizationScheme | None
    cache_strategy: str | None  # None: the cache is not quantized
    interleaves_experts: bool  # wherever their scheme allows it
