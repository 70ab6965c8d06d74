"""Completing an export from the source's files, once its blocks are committed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationScheme

from orchestrator.base.secrets import clean_settings
from orchestrator.cluster.pool import WorkerPool
from orchestrator.export.output import Output
from orchestrator.export.weights_map import GlobalWeightsMap
from orchestrator.planning.export_config import config_entries
from orchestrator.planning.model_info import ModelInfo
from workers.storage.durable import sync
from workers.storage.headers import INDEX, StoredTensor
from workers.storage.shards import SHARD_BYTES, Shard
from workers.worker import Worker


def complete(
    pool: WorkerPool,
    model_info: ModelInfo,
    weights: GlobalWeightsMap,
    destination: Output,
    schemes: list[QuantizationScheme],
    quantized_modules: Iterable[str],
    entries: dict[str, Any] | None = None,
    sparsity: dict[str, Any] | None = None,
) -> list[str]:
    """Add all that the blocks' shards lack. Returns the files that it wrote, other than shards.

    `entries` are further settings of the `quantization_config`.
    """
    folder = destination.partial
    _copy_remaining(pool, model_info, weights, destination)
    _write_index(weights, folder)
    _write_config(model_info, weights, folder, schemes, quantized_modules, entries or {}, sparsity)
    destination.record(model_info.side_files.removed)  # the others are known as the source's copies
    model_info.side_files.write(folder)
    return [INDEX, "config.json", *model_info.side_files.copied]


def take_shards(destination: Output, weights: GlobalWeightsMap, shards: list[Shard]) -> None:
    for shard in shards:
        destination.adopt(shard.file)
    weights.commit(destination.partial, shards, destination.store)


def _copy_remaining(
    pool: WorkerPool, model_info: ModelInfo, weights: GlobalWeightsMap, destination: Output
) -> None:
    """Have the workers copy each tensor that is still only in the source."""
    groups: list[dict[str, torch.dtype]] = []
    room = 0
    for name in sorted(filter(weights.in_source, weights)):
        if not groups or weights.info(name).nbytes > room:
            groups.append({})
            room = SHARD_BYTES
        groups[-1][name] = weights.info(name).dtype
        room -= weights.info(name).nbytes
    source = model_info.listing()
    tickets = [
        pool.submit(at % pool.size, Worker.copy_tensors, source, group, f"model-rest-{at + 1}")
        for at, group in enumerate(groups)
    ]
    for shards in pool.gather(tickets):
        take_shards(destination, weights, shards)


def _write_index(weights: GlobalWeightsMap, folder: Path) -> None:
    files = {}
    for name, place in sorted(weights.places.items()):
        assert isinstance(place, StoredTensor) and place.file.parent == folder, name
        files[name] = place.file.name
    write_json(folder / INDEX, {"metadata": {"total_size": weights.nbytes}, "weight_map": files})


def _write_config(
    model_info: ModelInfo,
    weights: GlobalWeightsMap,
    folder: Path,
    schemes: list[QuantizationScheme],
    quantized_modules: Iterable[str],
    entries: dict[str, Any],
    sparsity: dict[str, Any] | None,
) -> None:
    """The source's config, with a `quantization_config` if there are schemes."""
    config = json.loads(json.dumps(model_info.checkpoint.config))
    config, _ = clean_settings(config, model_info.side_files.needed_keys)
    if weights.dtype is not None:
        _set_dtype(config, str(weights.dtype).removeprefix("torch."))
    tensors = {name: weights.info(name) for name in weights}
    config |= config_entries(model_info, tensors, schemes, {*quantized_modules}, entries, sparsity)
    write_json(folder / "config.json", dict(sorted(config.items())))


def _set_dtype(config: dict[str, Any], dtype: str, top: bool = True) -> None:
    if config.pop("torch_dtype", None) or "dtype" in config or top:
        config["dtype"] = dtype
    for name, inner in config.items():
        if isinstance(inner, dict) and name.endswith("_config"):
            _set_dtype(inner, dtype, top=False)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=True) + "\n")


def write_text(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    sync(path)
