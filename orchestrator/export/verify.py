"""Reading an export back, using nothing but the folder."""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from compressed_tensors.utils.match import match_name

from orchestrator.export.destination import REPORT
from workers.errors import InputError, RunError, some
from workers.steps.finite import is_finite
from workers.storage.checkpoint import Checkpoint, take_quantization_config
from workers.storage.decode import DecodedTensor, TargetIndex
from workers.storage.durable import checksum
from workers.storage.headers import INDEX, StoredTensor, read_folder, read_json

Checksums = Callable[[list[Path]], list[str]]  # the SHA-256 of each file


def verify(folder: str | Path, checksums: Checksums | None = None) -> dict[str, Any]:
    """Check an export's files, index, config and scales. Raises `RunError` if it is damaged."""
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise InputError(f"no such folder: {folder}")
    if not (folder / REPORT).exists() and not (folder / "config.json").exists():
        raise InputError(f"{folder} is not an export: it has no config.json")
    try:
        return _verify(folder, checksums or _checksums)
    except InputError as error:  # the export is the thing under test, not an input
        raise RunError(f"the export is damaged: {error}") from None


def _checksums(paths: list[Path]) -> list[str]:
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(checksum, paths))


def _verify(folder: Path, checksums: Checksums) -> dict[str, Any]:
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
    found = dict(zip(recorded, checksums([folder / file for file in recorded]), strict=True))
    if changed := [file for file in recorded if found[file] != recorded[file]]:
        raise InputError(f"the checksum of {some(changed)} is not the one that was written")

    settings = take_quantization_config(read_json(folder / "config.json")) or {}
    quantized = {}
    if settings or report.get("saved_by") != "ShardedModel":  # its user may add any tensor
        if not settings and (scales := [name for name in stored if name.endswith(".weight_scale")]):
            raise InputError(f"the config has no quantization_config to explain {some(scales, 2)}")
        tensors = Checkpoint(folder).tensors
        quantized = {name: t for name, t in tensors.items() if isinstance(t, DecodedTensor)}
        masked = {
            tensor.file: name
            for name, tensor in tensors.items()
            if name not in stored and isinstance(tensor, StoredTensor)
        }
        for name in masked.values():  # one bitmask of each shard
            tensors[name].read()
    _check_ignore(settings.get("ignore") or [], stored, set(quantized))
    _check_values(quantized, settings)
    _check_static_scales(stored, set(quantized), settings)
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
    groups = (settings.get("config_groups") or {}).values()
    widths = {(group.get("weights") or {}).get("group_size") for group in groups}
    by_file: dict[Path, list[str]] = defaultdict(list)
    for name, tensor in quantized.items():
        by_file[tensor.parts[0].file].append(name)
        for part in tensor.parts:
            if part.name.endswith("_scale") and part.dtype.is_floating_point:
                _check_scale(part)
            grouped = part.name.endswith(".weight_scale") and widths and not {None, -1} & widths
            if grouped and tensor.shape[-1] // part.shape[-1] not in widths:
                raise InputError(f"{part.name} does not have the config's group size")
    for names in by_file.values():
        name = min(names, key=lambda each: quantized[each].numel)
        try:
            weight = quantized[name].read()
        except (RuntimeError, ValueError, KeyError, AssertionError, TypeError) as error:
            raise InputError(f"{name} cannot be decoded: {error!r}") from None
        if weight.shape != quantized[name].shape or not is_finite(weight):
            raise InputError(f"{name} does not decode to a finite matrix of its shape")


def _check_static_scales(
    stored: dict[str, StoredTensor], quantized: set[str], settings: dict[str, Any]
) -> None:
    """Activations and the cache must have the scales that the config promises."""
    groups = (settings.get("config_groups") or {}).values()
    inputs = TargetIndex([(g.get("targets") or [], g.get("input_activations")) for g in groups])
    for stem in sorted(key.removesuffix(".weight") for key in quantized):
        args = inputs.find(stem)
        if args and args.get("dynamic") is not True:
            name = f"{stem}.input_{'global_' if args.get('dynamic') else ''}scale"
            if name not in stored:
                raise InputError(f"the config calls for {name}, which is missing")
            _check_scale(stored[name])
    cached = [t for name, t in stored.items() if name.endswith((".k_scale", ".v_scale"))]
    cache = settings.get("kv_cache_scheme")
    if cache and not cache.get("dynamic") and not cached:
        raise InputError("the config has a kv_cache_scheme, but there is no k_scale or v_scale")
    for tensor in cached if cache else ():
        _check_scale(tensor)


def _check_scale(stored: StoredTensor) -> None:
    scale = stored.read().float()
    if not is_finite(scale) or not scale.all():
        raise InputError(f"{stored.name} holds a zero, NaN or infinity")
