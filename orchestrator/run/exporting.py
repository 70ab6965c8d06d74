"""The end of a run: its committed blocks become an export, which is checked and reported."""

import itertools
import re
from collections.abc import Collection, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor

from orchestrator.base.progress import describe_loss
from orchestrator.base.settings import Job
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.sources import sources_of
from orchestrator.export.contents import file_entry
from orchestrator.export.finishing import (
    GlobalWeightsMap,
    batches_of,
    finish_export,
    write_json,
    write_text,
)
from orchestrator.export.output import Output
from orchestrator.export.ownership import PAGE, REPORT
from orchestrator.export.scheme_check import CACHE_SCALES
from orchestrator.export.verify import verify
from orchestrator.plan.plan import Plan
from orchestrator.recipe.loading import RECIPE
from orchestrator.report.card import render_card, serving_command
from orchestrator.report.page import render_page
from orchestrator.report.summary import count_zeros
from orchestrator.run.passes import require_finite
from orchestrator.run.preparation import PreparedJob
from orchestrator.serving.export_config import MISREAD, TRANSFORMERS_MISREADS, config_entries
from orchestrator.source.finding import ModelSource
from orchestrator.source.loaded import LoadedSource
from orchestrator.source.loader_files import CARD
from workers.compress.inputs import STATIC_PARTS
from workers.errors import RunError, some
from workers.formats.checkpoint import TRANSFORMERS_WEIGHTS
from workers.formats.decode import parts_of
from workers.formats.encodings import interleaved_key, is_interleaved
from workers.formats.headers import StoredTensor, read_headers, read_json
from workers.model.draft_layers import cache_scale_name, mtp_layers, split_layer
from workers.passes.without_data import FusedMatrix, InputScales, WithoutDataPass
from workers.protocol import BlockResult, Task
from workers.runtime.timeline import Timeline

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Of dense weights. It does not depend on the workers, so that the export's files do not either.
SHARE_BYTES = 1 << 30


def is_past_gate(job: Job, report: dict[str, Any]) -> bool:
    return job.max_kl is not None and report["evaluation"]["kl"] > job.max_kl


def require_within_gate(job: Job, report: dict[str, Any], consequence: str) -> None:
    if is_past_gate(job, report):
        kl = report["evaluation"]["kl"]
        raise RunError(
            f"the export's KL of {kl:.5g} is past --max-kl {job.max_kl:g}. {consequence}"
        )


def write_card(prepared: PreparedJob, report: dict[str, Any]) -> None:
    """Adds `card` to the report, and the card to its `files`."""
    folder = prepared.destination.partial
    files = {entry["file"]: entry for entry in report["files"]}
    kept = _unused_name(files) if CARD in files else None
    prepared.destination.record(filter(None, [CARD, kept]))
    if kept is not None:
        (folder / CARD).replace(folder / kept)
        files[kept] = files[CARD] | {"file": kept}
    inherited = prepared.plan.model_info.side_files.metadata or {}
    report["card"] = _facts(prepared, report, inherited) | {"source_card": kept}
    write_text(folder / CARD, render_card(report))
    files[CARD] = file_entry(folder, CARD)
    report["files"] = [files[name] for name in sorted(files)]


def _facts(
    prepared: PreparedJob, report: dict[str, Any], inherited: dict[str, Any]
) -> dict[str, Any]:
    job = prepared.job
    data = _names(job.data) if prepared.samples is not None else []
    # The Hub rejects a card whose base model or dataset is not in the form of one of its names.
    metadata = {
        "base_model": prepared.name if _HUB_NAME.fullmatch(prepared.name) else None,
        "base_model_relation": "quantized",
        **inherited,
        "datasets": [found[0] for name in data if (found := _HUB_NAME.match(name))],
        "library_name": _library(report),
        "tags": ["compressed-tensors", "shardline"],
    }
    return {
        "metadata": {key: value for key, value in metadata.items() if value},
        "summary": prepared.plan.recipe.summary,
        "was_loaded": isinstance(prepared.source, LoadedSource),
        "data": data,
        "eval_data": _names(job.eval_data),
    }


def _library(report: dict[str, Any]) -> str:
    """The Hub shows how to load a model with this library, and assumes transformers for none."""
    if report["loads_in_transformers"]:
        return "transformers"
    return "vllm" if serving_command(report, ".") else "shardline"


def _names(data: Any) -> list[str]:
    sources = [] if data is None else sources_of(data)
    names = (each.name for each in sources if isinstance(each.data, str | Path))
    return [name.removeprefix("hf://").removeprefix("datasets/") for name in names]


def _unused_name(taken: dict[str, Any]) -> str:
    """The source may itself be an export."""
    later = (f"README.source-{number}.md" for number in itertools.count(2))
    return next(name for name in itertools.chain(["README.source.md"], later) if name not in taken)


def round_mtp(
    pool: WorkerPool,
    plan: Plan,
    task: Task,
    destination: Output,
    blocks: Mapping[int, BlockResult],
) -> dict[int, BlockResult]:
    """Round them with scales from the committed `blocks`. Returns them as one more block."""
    if not plan.mtp:
        return {}
    written: dict[str, StoredTensor] = {}
    inputs: InputScales = {}
    static = {m.like for m in plan.mtp if m.settings.inputs and m.settings.inputs.is_observed}
    if static or plan.recipe.kv_cache:
        paths = [destination.partial / s.file for block in blocks.values() for s in block.shards]
        for header in read_headers(paths, destination.store):
            written |= header
        reached = {each.name for block in blocks.values() for each in block.modules if each.tokens}
        inputs = {like[0]: _widest_inputs(like, reached, written) for like in static}
    cache = _cache_scales(plan, written)
    matrices = sorted(plan.mtp, key=lambda each: _place(plan, each))
    shares = batches_of(matrices, lambda m: m.shape[0] * m.shape[1] * m.dtype.itemsize, SHARE_BYTES)
    role = pool.assign(WithoutDataPass)(task)
    method = WithoutDataPass.round_mtp
    # Neighbours go to one worker, which may have to download each file that it reads from.
    tickets = [
        role.submit(at * role.size // len(shares), method, at, share, inputs, {} if at else cache)
        for at, share in enumerate(shares)
    ]
    whole = BlockResult(len(plan.blocks) + 1)
    for result in role.gather(tickets):
        whole.shards += result.shards
        whole.modules += result.modules
    return {whole.index: whole}


def _place(plan: Plan, matrix: FusedMatrix) -> tuple[str, int]:
    """The matrix's file, and its place there."""
    tensor = plan.model_info.checkpoint.tensors[matrix.keys[0]]
    stored = tensor if isinstance(tensor, StoredTensor) else tensor.parts[0]
    return stored.file.name, stored.offset or 0


def _widest_inputs(
    stems: Collection[str], reached: Collection[str], written: Mapping[str, StoredTensor]
) -> dict[str, Tensor]:
    """Pick the input scales that clip least, since experts of two layers are unrelated."""
    found = [
        {s: each.read() for s, each in parts_of(written, f"{stem}.input_", STATIC_PARTS).items()}
        for stem in [stem for stem in stems if stem in reached] or stems
    ]
    # A global scale multiplies, where a plain one divides.
    return max(
        found, key=lambda own: float(own["scale"] if "scale" in own else -own["global_scale"])
    )


def _cache_scales(plan: Plan, written: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    """Give each MTP layer the cache scales of the last block that has any."""
    keys = [key for key in written if key.endswith(CACHE_SCALES)]
    keys.sort(key=lambda key: int(split_layer(key)[0].rpartition(".")[2]))
    family = plan.model_info.model.config.model_type
    last = {cache_scale_name(split_layer(key)[1], family): written[key] for key in keys}
    layers = mtp_layers(plan.model_info.checkpoint.tensors)
    return {f"{layer}.{rest}": each.read() for layer in layers for rest, each in last.items()}


def check_copied_tensors(prepared: PreparedJob, pool: WorkerPool) -> None:
    """Look for NaN outside the blocks at the start, since those tensors are written last."""
    if prepared.journal.blocks:
        return  # it was done before the first of them
    plan = prepared.plan
    in_blocks = {key for block in plan.blocks for key in (*block.copied, *block.replaced)}
    require_finite(pool, plan.model_info, plan.model_info.checkpoint.tensors.keys() - in_blocks)


class Exporter:
    """The stages after the last block, which a run calls in the order in which they stand."""

    _export: ModelSource  # set once it has been verified

    def __init__(
        self, prepared: PreparedJob, pool: WorkerPool, timeline: Timeline, task: Task
    ) -> None:
        self._prepared = prepared
        self._pool = pool
        self._timeline = timeline
        self._task = task
        self._destination = prepared.destination
        self._folder = prepared.destination.partial
        self._progress = prepared.progress

    def round_head_and_mtp(self) -> dict[int, BlockResult]:
        """Round the head and the MTP layers, if the recipe targets them, each as one more block."""
        plan = self._prepared.plan
        results = {}
        with self._timeline.phase("export"):
            if plan.head is not None:
                role = self._pool.assign(WithoutDataPass, rank=0)(self._task)
                head = role.call(0, WithoutDataPass.round_head, plan.head, plan.targets[-1].solver)
                results[head.index] = head
            blocks = self._prepared.journal.blocks
            results |= round_mtp(self._pool, plan, self._task, self._destination, blocks)
            for result in results.values():
                for shard in result.shards:
                    self._destination.adopt(shard.file)
        return results

    def assemble(self, blocks: dict[int, BlockResult]) -> dict[str, Any]:
        """Complete the export around these blocks. Returns the report's entries on its files."""
        plan = self._prepared.plan
        source = plan.model_info
        drafted = {stem for matrix in plan.mtp for stem in matrix.shapes}
        stems = {*plan.matrices, *drafted}
        weights = GlobalWeightsMap(source.checkpoint)
        weights.drop(chain(source.tied_copies(), plan.mtp_keys, *(b.replaced for b in plan.blocks)))
        weights.drop([f"{plan.head.stem}.weight"] if plan.head else [])
        with self._timeline.phase("export"):
            shards = [shard for index in sorted(blocks) for shard in blocks[index].shards]
            weights.commit(self._folder, shards, self._destination.store)
            if lost := [stem for stem in sorted(stems) if not _is_written(stem, weights)]:
                raise RunError(f"no worker wrote {some(lost)}")
            config = config_entries(
                source,
                weights.infos(),
                plan.schemes,
                {target.name for target in plan.quantized},
                {key: value for step in plan.steps for key, value in step.config.items()},
                _sparsity_config(plan, blocks, weights),
            )
            recipe = {RECIPE: plan.recipe.to_yaml()}
            contents = finish_export(
                self._pool, self._destination, source, weights, config, plan.unties_head, recipe
            )
        # The config's model lacks what steps added, and MTP layers, whose stacks are now matrices.
        unmatched = {
            name
            for name in weights.keys() - source.checkpoint.tensors.keys()
            if name.rpartition(".")[0] not in stems and not name.endswith(CACHE_SCALES)
            if not is_interleaved(name)
        }
        unmatched |= set(contents["unmatched_tensors"]) - plan.mtp_keys
        unmatched |= {f"{stem}.weight" for stem in drafted}
        return contents | {"unmatched_tensors": sorted(unmatched)}

    def verify(self, files: dict[str, Any]) -> None:
        with self._timeline.phase("verify"):
            write_json(self._folder / REPORT, files)
            self._export = self._destination.as_model(each["file"] for each in files["shards"])
            notices = verify(self._export, self._pool.checksums)["notices"]
        # The plan has named the readers' faults, at the start.
        self._progress.notice(*(notice for notice in notices if MISREAD not in notice))
        refusals = [notice for notice in notices if notice.startswith(TRANSFORMERS_MISREADS)]
        if self._prepared.plan.transformers_problem is None:
            self._progress.notice(*refusals)

    def evaluate(self, batch_tokens: int) -> dict[str, Any]:
        """Returns the report's entry on the loss, if the job has `--eval-data`."""
        if (comparison := self._prepared.comparison) is None:
            return {}
        with self._timeline.phase("evaluate"):
            export = comparison.admit(self._export)
            self._pool.serve(export.listing())
            source = self._prepared.plan.model_info.checkpoint.dtype
            dtype = self._pool.evaluation_dtype(self._prepared.job, source)
            loss = comparison.run(self._pool, export, dtype, batch_tokens, self._progress)
        self._progress.say(describe_loss(loss))
        return {"evaluation": loss}

    def write_report(self, report: dict[str, Any]) -> None:
        """Write the report and the card, and then raise `RunError` if KL is past `--max-kl`."""
        job = self._prepared.job
        if is_past_gate(job, report):
            report["status"] = "rejected"
        config = read_json(self._folder / "config.json")
        report["loads_in_transformers"] = TRANSFORMERS_WEIGHTS not in config
        write_card(self._prepared, report)
        write_json(self._folder / REPORT, report)
        write_text(self._folder / PAGE, render_page(report))
        require_within_gate(
            job,
            report,
            f"The work is kept in {self._destination.place}; the same command with a higher limit "
            "finishes from there",
        )


def _is_written(stem: str, weights: GlobalWeightsMap) -> bool:
    keys = [f"{stem}.{form}" for form in ("weight", "weight_packed", "bitmask")]
    return any(key in weights for key in (*keys, interleaved_key(stem, "weight_packed")))


def _sparsity_config(
    plan: Plan, blocks: dict[int, BlockResult], weights: GlobalWeightsMap
) -> dict[str, Any] | None:
    """Describe the bitmask formats only, as vLLM refuses a sparsity config that has targets."""
    masked = [m for each in blocks.values() for m in each.modules if f"{m.name}.bitmask" in weights]
    if (figures := count_zeros(masked, "sparsity")) is None:
        return None
    stems = {module.name for module in masked}
    names = [m.name for m in plan.targets if m.experts is None and m.matrices.keys() & stems]
    return {
        "format": plan.recipe.sparse_format,
        "targets": sorted({*names, *stems}),
        "ignore": [],
        "global_sparsity": figures["zeros"],
        "sparsity_structure": figures["structure"],
    }
