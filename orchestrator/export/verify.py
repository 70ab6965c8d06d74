"""Reading an export back, using nothing but the folder and never its code."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.base.addresses import bucket_url
from orchestrator.export.contents import ConfigChanged, ReportedContents, check_files, files_in
from orchestrator.export.ownership import REPORT
from orchestrator.export.tensor_check import TensorCheck
from orchestrator.planning.file_kinds import ADAPTER, LOADED, is_kind
from orchestrator.planning.source import ModelSource, find_model
from workers.errors import InputError, RunError, some
from workers.storage import durable
from workers.storage.bucket import UNIQUE_SHARD
from workers.storage.durable import Checksums
from workers.storage.headers import INDEX, StoredTensor, bounded_json, read_folder, read_json
from workers.storage.store import ReadOnlyStore
from workers.storage.zero_tails import refuse_zero_tails


def verify(export: str | Path | ModelSource, checksums: Checksums | None = None) -> dict[str, Any]:
    """Check an export's files, and its tensors against its config. Raises `RunError` on damage.

    The result's `notices` say what could not be checked, and which reader would misread it.
    """
    if not isinstance(export, ModelSource):
        export = find_export(export)
    if not export.folder.is_dir():
        raise InputError(f"no such folder: {export.place}")
    if not any((export.folder / name).exists() for name in (REPORT, INDEX, "config.json")):
        raise InputError(f"{export.place} is not an export: it has no config.json")
    try:
        return _verify(export, checksums)
    except (InputError, OSError) as error:  # the export is the thing under test, not an input
        cause = str(error).replace(str(export.folder), export.place)
        raise RunError(f"the export is damaged: {cause}") from None


def find_export(place: str | Path) -> ModelSource:
    return find_model(place) if bucket_url(place) else ModelSource(Path(place).expanduser())


def _verify(export: ModelSource, checksums: Checksums | None) -> dict[str, Any]:
    folder = export.folder
    store = export.store()
    for path in folder.glob("*.json"):
        if path.name == REPORT or is_kind(path.name, LOADED):
            bounded_json(path)
    checksums = checksums or partial(durable.checksums, checksum_of=store.checksum)
    record = ReportedContents.of(folder)
    stored = read_folder(folder, store)
    if not record.shards:  # else their checksums say more
        refuse_zero_tails(stored.values())
    shards = {tensor.file.name for tensor in stored.values()}
    files = {*files_in(folder), *export.files}
    # A bucket also has the shards of a run that is replacing the export, or of a late worker.
    unused = set(filter(UNIQUE_SHARD.fullmatch, files - shards))
    _check_index(folder, stored, shards, sorted(files - unused), store)
    try:
        notices = check_files(folder, files, record, shards, checksums)
    except ConfigChanged as changed:
        try:
            causes = list(TensorCheck(folder, record, stored).findings())
        except InputError as error:
            causes = [str(error)]
        raise InputError(_some_findings([str(changed), *causes])) from None
    check = TensorCheck(folder, record, stored)
    if (findings := list(check.findings())) and record.saved_by != "ShardedModel":
        raise InputError(_some_findings(findings))
    if findings:  # its user may add, remove or reshape any tensor
        notices.append(f"as it was edited, it differs from its config: {_some_findings(findings)}")
    return {
        "tensors": len(stored),
        "quantized": len(check.quantization.matrices),
        "shards": len(shards),
        "checksums": len(record.shards),
        "notices": notices + check.notices,
    }


def _some_findings(findings: list[str]) -> str:
    more = f"; and {len(findings) - 3} more" if len(findings) > 3 else ""
    return "; ".join(findings[:3]) + more


def _check_index(
    folder: Path,
    stored: dict[str, StoredTensor],
    shards: set[str],
    files: list[str],
    store: ReadOnlyStore,
) -> None:
    if (folder / INDEX).exists():
        listed = read_json(folder / INDEX).get("weight_map") or {}
        if unlisted := [name for name in stored if name not in listed]:
            raise InputError(f"the index lacks {some(unlisted)}")
        if hidden := shards - set(listed.values()):
            raise InputError(f"loaders would read {some(hidden)} in place of the index's shards")
    names = [name for name in files if "/" not in name]
    if adapter := [name for name in names if is_kind(name, ADAPTER)]:
        raise InputError(f"with {some(adapter)} in it, loaders take it for an adapter")
    if stray := [name for name in names if name.endswith(".safetensors") and name not in shards]:
        raise InputError(f"the index does not list {some(stray)}")
    starts: dict[Path, int] = {}
    sizes: Counter[Path] = Counter()
    for tensor in stored.values():
        if tensor.offset is not None:
            starts[tensor.file] = min(starts.get(tensor.file, tensor.offset), tensor.offset)
            sizes[tensor.file] += tensor.nbytes
    lengths = {path: stamp.size for path in starts if (stamp := store.stat(path))}
    if padded := [p.name for p, start in starts.items() if start + sizes[p] != lengths.get(p)]:
        raise InputError(f"{some(padded)} holds more than the tensors that the index gives it")
