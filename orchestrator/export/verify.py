"""Reading an export back, using nothing but the folder."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from compressed_tensors.utils.match import match_name

from orchestrator.export.assemble import REPORT
from workers.checkpoint.decode import DecodedTensor
from workers.checkpoint.files import INDEX, StoredTensor, read_folder, read_json
from workers.checkpoint.shards import checksum
from workers.checkpoint.source import Checkpoint, take_quantization_config
from workers.errors import InputError, RunError, some
from workers.passes.results import is_finite


def verify(folder: str | Path) -> dict[str, Any]:
    """Check an export's files, index, config and scales. Raises `RunError` if it is damaged."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"no such folder: {folder}")
    if not (folder / REPORT).exists() and not (folder / "config.json").exists():
        raise InputError(f"{folder} is not an export: it has no config.json")
    try:
        return _verify(folder)
    except InputError as error:  # the export is the thing under test, not an input
        raise RunError(f"the export is damaged: {error}") from None


def _verify(folder: Path) -> dict[str, Any]:
    stored = read_folder(folder)
    files = {tensor.file.name for tensor in stored.values()}
    if (folder / INDEX).exists():
        listed = read_json(folder / INDEX)["weight_map"]
        if unlisted := [name for name in stored if name not in listed]:
            raise InputError(f"the index lacks {some(unlisted)}")
    if stray := {path.name for path in folder.glob("*.safetensors")} - files:
        raise InputError(f"the index does not list {some(sorted(stray))}")
    report = read_json(folder / REPORT) if (folder / REPORT).exists() else {}
    recorded = {shard["file"]: shard["sha256"] for shard in report.get("shards", ())}
    if recorded and set(recorded) != files:
        raise InputError(
            f"the report and the index disagree on {some(sorted(set(recorded) ^ files))}"
        )
    with ThreadPoolExecutor(4) as pool:
        found = dict(zip(recorded, pool.map(checksum, (folder / f for f in recorded)), strict=True))
    if changed := [file for file in recorded if found[file] != recorded[file]]:
        raise InputError(f"the checksum of {some(changed)} is not the one that was written")

    settings = take_quantization_config(read_json(folder / "config.json")) or {}
    quantized = {}
    if settings or report.get("saved_by") != "ShardedModel":  # whose user may add any tensor
        if not settings and (scales := [name for name in stored if name.endswith(".weight_scale")]):
            raise InputError(f"the config has no quantization_config to explain {some(scales, 2)}")
        tensors = Checkpoint(folder).tensors
        quantized = {name: t for name, t in tensors.items() if isinstance(t, DecodedTensor)}
    _check_ignore(settings.get("ignore") or [], stored, set(quantized))
    _check_values(quantized, settings)
    return {
        "tensors": len(stored),
        "quantized": len(quantized),
        "shards": len(files),
        "checksums": len(recorded),
    }


def _check_ignore(ignore: list[str], stored: dict[str, StoredTensor], quantized: set[str]) -> None:
    """A loader quantizes what `ignore` does not cover, so it must match what was written."""
    exact = set(ignore)
    patterns = [pattern for pattern in ignore if pattern.startswith("re:")]

    def ignored(key: str) -> bool:
        stem = key.removesuffix(".weight")
        return stem in exact or any(match_name(stem, pattern) for pattern in patterns)

    if wrong := sorted(filter(ignored, quantized)):
        raise InputError(f"the config ignores quantized weights: {some(wrong)}")
    parents = {key.rsplit(".", 2)[0] for key in quantized}
    beside = [
        key
        for key, tensor in stored.items()
        if key.endswith(".weight") and len(tensor.shape) == 2 and key not in quantized
        if key.rsplit(".", 2)[0] in parents and "embed" not in key and "bias" not in key
    ]
    if uncovered := [key for key in beside if not ignored(key)]:
        raise InputError(f"dense weights are missing from the config's ignore: {some(uncovered)}")


def _check_values(quantized: dict[str, DecodedTensor], settings: dict[str, Any]) -> None:
    """Check every scale, and decode the smallest matrix of each shard as a loader would."""
    widths = {
        (g.get("weights") or {}).get("group_size")
        for g in settings.get("config_groups", {}).values()
    }
    by_file: dict[Path, list[str]] = defaultdict(list)
    for name, tensor in quantized.items():
        by_file[tensor.parts[0].file].append(name)
        for part in tensor.parts:
            if not part.name.endswith(".weight_scale") or not part.dtype.is_floating_point:
                continue
            scale = part.read().float()
            if not is_finite(scale) or not scale.all():
                raise InputError(f"{part.name} holds a zero, NaN or infinity")
            if None not in widths and tensor.shape[-1] // scale.shape[-1] not in widths:
                raise InputError(f"{part.name} does not have the config's group size")
    for names in by_file.values():
        name = min(names, key=lambda each: quantized[each].numel)
        try:
            weight = quantized[name].read()
        except (RuntimeError, ValueError, KeyError, AssertionError, TypeError) as error:
            raise InputError(f"{name} cannot be decoded: {error!r}") from None
        if weight.shape != quantized[name].shape or not is_finite(weight):
            raise InputError(f"{name} does not decode to a finite matrix of its shape")
