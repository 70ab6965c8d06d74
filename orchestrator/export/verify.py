"""`verify`: reading an export back, using nothing but the folder and never its code."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.utils import get_num_kv_heads
from torch import nn
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from orchestrator.base.secrets import escape_controls
from orchestrator.base.settings import bucket_url
from orchestrator.export import model_check
from orchestrator.export.contents import (
    ConfigChanged,
    ReportedContents,
    check_files,
    count_types,
    files_in,
)
from orchestrator.export.model_check import mtp_misfits, outside_mtp
from orchestrator.export.ownership import REPORT
from orchestrator.export.scheme_check import Quantization
from orchestrator.serving.export_config import MISREAD, TRANSFORMERS_MISREADS, refusal
from orchestrator.serving.transformers_load import transformers_problem
from orchestrator.serving.vllm import ExportTraits, vllm_problem
from orchestrator.source.finding import ModelSource, find_model
from orchestrator.source.loader_files import ADAPTER, LOADED, is_kind
from workers.errors import InputError, RunError, some
from workers.formats.checkpoint import TRANSFORMERS_WEIGHTS, Checkpoint, take_quantization_config
from workers.formats.encodings import is_interleaved
from workers.formats.headers import (
    INDEX,
    StoredTensor,
    bounded_json,
    read_folder,
    read_json,
    refuse_zero_tails,
)
from workers.io.bucket import UNIQUE_SHARD
from workers.io.store import Checksums, ReadOnlyStore
from workers.io.store import checksums as file_checksums
from workers.model.experts import find_experts
from workers.model.layout import Layout, stored_stems
from workers.model.skeleton import build_skeleton
from workers.runtime.tensors import is_finite_or_exempt


class TensorCheck:
    """Checks an export's tensors against its config.

    What no export may have raises `InputError`. What an edited model may have is a finding.
    """

    def __init__(
        self, folder: Path, record: ReportedContents, stored: dict[str, StoredTensor]
    ) -> None:
        self._folder = folder
        self._record = record
        self._stored = stored
        self._config = read_json(folder / "config.json")
        self._as_written = copy.deepcopy(self._config)
        self.quantization = Quantization(stored, take_quantization_config(self._config) or {})
        self.notices: list[str] = []

    def findings(self) -> Iterator[str]:
        quantization = self.quantization
        record = self._record
        scales = (".weight_scale", ".weight_packed")
        if unexplained := [name for name in quantization.tensors if name.endswith(scales)]:
            yield f"the config has no quantization_config to explain {some(unexplained, 2)}"
        if reason := self._why_no_model():
            self.notices.append(f"the tensors were not compared with the config's model: {reason}")
            yield from self._without_model()
        else:
            yield from self._with_model()
        yield from mtp_misfits(quantization.tensors, quantization.matrices)
        yield from quantization.check_values()
        if record.tensor_types not in (None, types := count_types(self._stored)):
            yield f"its tensors' types are {types}, but those written were {record.tensor_types}"
        if record.files is None:  # else each was checked as it was written
            self._check_finite()

    def _why_no_model(self) -> str | None:
        config = self._config
        is_known = str(config.get("model_type")) in CONFIG_MAPPING
        if any("Model" in name or "Config" in name for name in config.get("auto_map") or ()):
            used = self._record.trust_remote_code
            if used is None:
                used = not is_known or not any(
                    hasattr(transformers, n) for n in config.get("architectures") or ()
                )
            return "that needs its own code, which is never run" if used else None
        then = self._record.versions.get("transformers", transformers.__version__)
        if not is_known and then != transformers.__version__:
            return f"it is from transformers {then}, and {transformers.__version__} lacks it"
        if not is_known and self._record.model_type != config.get("model_type"):
            raise InputError(
                f"transformers does not know the model type {config.get('model_type')!r}"
            )
        return None

    def _without_model(self) -> Iterator[str]:
        quantization = self.quantization
        quantization.check_matrices({})
        quantization.check_cache(heads=None)
        parents = {stem.rpartition(".")[0] for stem in quantization.matrices}
        beside = [s for s in self._dense_matrices(()) if s.rpartition(".")[0] in parents]
        quantization.check_dense([s for s in beside if "embed" not in s and "bias" not in s])
        if self._record.files is None:  # own code may mean anything by a key, so checksums win
            tensors = quantization.tensors
            of_blocks = outside_mtp(quantization.matrices, tensors)
            yield from model_check.misfits_by_config(self._config, tensors, of_blocks)

    def _with_model(self) -> Iterator[str]:
        quantization = self.quantization
        shapes = model_check.Shapes(self._folder, self._config, quantization.tensors)
        model = build_skeleton(shapes, torch.float32, trust_remote_code=False)
        layout = Layout(model, shapes)
        modules = dict(model.named_modules(remove_duplicate=False))
        keys = {name: layout.key_of(f"{name}.weight") for name in modules}
        linear = [name for name, each in modules.items() if isinstance(each, nn.Linear)]
        names = {stem: name for name in linear for stem in stored_stems(layout, name)}
        quantization.check_matrices(names)
        compressed = {f"{stem}.weight" for stem in quantization.matrices}
        misfits = [
            *model_check.misfits(model, layout, quantization.tensors),
            *self._unmatched(model, layout, compressed),
        ]
        yield from misfits
        if misfits and self._record.saved_by != "ShardedModel":
            return  # they are the cause of whatever else would be found
        tables = {keys[name] for name, each in modules.items() if isinstance(each, nn.Embedding)}
        dense = [
            name for name in linear if not quantization.matrices.keys() & stored_stems(layout, name)
        ]
        quantization.check_dense(list(dict.fromkeys(dense + self._dense_matrices(tables))))
        by_head = quantization.cache is not None and quantization.cache.strategy == "attn_head"
        text = model.config.get_text_config(decoder=True)
        quantization.check_cache(get_num_kv_heads(text) if by_head else None)
        if scaled := outside_mtp(quantization.cache_scales, quantization.tensors):
            yield from model_check.caches_without_scales(model, layout, scaled)
            self.notices += model_check.cache_warnings(model, layout, quantization.cache_scales)
        self.notices += self._transformers_warnings(model, layout)
        if problem := vllm_problem(self._as_export(model, layout, names)):
            self.notices.append(f"vLLM {MISREAD}: {problem}")

    def _transformers_warnings(self, model: Any, layout: Layout) -> Iterator[str]:
        """An export of an earlier release does not make transformers raise, so it is judged."""
        said = str(self._as_written.get(TRANSFORMERS_WEIGHTS))
        settings = self._as_written.get("quantization_config") or {}
        if said.startswith(TRANSFORMERS_MISREADS):
            yield escape_controls(said)
        elif problem := transformers_problem(model, layout, settings, self._stored):
            yield refusal(problem)

    def _dense_matrices(self, tables: Iterable[str | None]) -> list[str]:
        """The stems by which vLLM looks up whether a layer is quantized."""
        stems = []
        skipped = set(tables)
        for key, tensor in self.quantization.tensors.items():
            stem, _, suffix = key.rpartition(".")
            is_matrix = len(tensor.shape) == 2 and suffix == "weight" and key not in skipped
            is_stack = len(tensor.shape) == 3 and "experts" in stem
            if (is_matrix or is_stack) and stem not in self.quantization.matrices:
                stems.append(stem)
        return stems

    def _unmatched(self, model: Any, layout: Layout, compressed: set[str]) -> Iterator[str]:
        """The report lists those that the source had. With no such list, the likely ones pass."""
        record = self._record
        surplus = set(model_check.surplus(layout))
        unused = model_check.unexpected(model, layout)
        absent = model_check.absent_buffers(model, layout)
        twice = model_check.stored_twice(layout)
        if (known := record.unmatched_tensors) is not None:
            allowed = set(known)
            for name in known:
                is_stored = name in self._stored or name in self.quantization.tensors
                if not is_stored and name not in layout.shapes:
                    yield f"{name} is missing"
        else:
            allowed = set(unused)
            if record.shards:
                allowed.update(absent)
            else:
                allowed.difference_update(model_check.in_text_blocks(unused, layout))
                yield from model_check.odd_types(
                    {name: each for name, each in self._stored.items() if name not in surplus}
                )
            if passed := [key for key in unused if key in allowed]:
                self.notices.append(f"not in the config's model, so not checked: {some(passed)}")
        worked_on = compressed | {f"{module.name}.weight" for module in record.modules}
        for key in sorted(outside_mtp(surplus & worked_on, surplus) | (set(unused) - allowed)):
            yield f"the config's model has no place for {key}"
        for name in absent:
            if name not in allowed:
                yield f"the config calls for {name}, which is missing"
        for key, leader in twice.items():
            if key in compressed or not Checkpoint(self._folder, stored=self._stored).equal(
                key, leader
            ):
                tie = f"the config ties {key} to {leader}, but they differ"
                if key in allowed:
                    self.notices.append(f"{tie}; transformers unties them, and vLLM does not")
                else:
                    yield tie

    def _as_export(self, model: Any, layout: Layout, names: dict[str, str]) -> ExportTraits:
        quantization = self.quantization
        schemes = quantization.schemes
        projections: dict[str, dict[str, Any]] = {}
        for stem, name in names.items():
            if stem in schemes and (block := model_check.block_of(name)):
                projections.setdefault(block, {})[name] = schemes[stem]
        experts: dict[str, Any] = {}
        for spec in find_experts(model, ""):
            origin = layout.origins.get(f"{spec.name}.down_proj")
            key = origin.keys[0] if origin else ""
            # A stack that the layout made of an export's pieces is named after their parent.
            stems = (key.removesuffix(".weight"), key.replace(".down_proj", ".0.down_proj"))
            for stem in schemes.keys() & stems:
                experts[spec.name] = schemes[stem]
        head = model.get_output_embeddings()
        heads = (stem for stem, name in names.items() if model.get_submodule(name) is head)
        return ExportTraits(
            model=model,
            dtype=str(self._config.get("dtype") or self._config.get("torch_dtype")),
            head=schemes.get(next(heads, "")),
            cache_strategy=quantization.cache and quantization.cache.strategy,
            interleaves_experts=any(map(is_interleaved, self._stored)),
            schemes=[scheme for scheme in quantization.groups if scheme.weights is not None],
            sparse_format=quantization.sparsity.get("format") if quantization.masked else None,
            projections=projections,
            experts=experts,
            is_packed=any(scheme.format != "dense" for scheme in quantization.groups),
        )

    def _check_finite(self) -> None:
        for name, tensor in self.quantization.tensors.items():
            if isinstance(tensor, StoredTensor) and not is_finite_or_exempt(name, tensor.read()):
                raise InputError(f"{name} holds NaN or infinity")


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
    checksums = checksums or partial(file_checksums, checksum_of=store.checksum)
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
