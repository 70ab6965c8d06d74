"""The end of a run: its committed blocks become an export, which is checked and reported on."""

from itertools import chain
from typing import Any

from orchestrator.base.progress import describe_loss
from orchestrator.cluster.pool import WorkerPool
from orchestrator.export.finishing import finish_export, write_json, write_text
from orchestrator.export.mtp import round_mtp
from orchestrator.export.ownership import PAGE, REPORT
from orchestrator.export.scheme_check import CACHE_SCALES
from orchestrator.export.verify import verify
from orchestrator.export.weights_map import GlobalWeightsMap
from orchestrator.planning.export_config import MISREAD, TRANSFORMERS_MISREADS, config_entries
from orchestrator.planning.plan import Plan
from orchestrator.planning.source import ModelSource
from orchestrator.recipe.history import RECIPE
from orchestrator.report.page import render_page
from orchestrator.report.summary import count_zeros
from orchestrator.run.card import write_card
from orchestrator.run.gate import is_past_gate, require_within_gate
from orchestrator.run.preparation import PreparedJob
from orchestrator.schedules.finite import require_finite
from workers.errors import RunError, some
from workers.passes.without_data import WithoutDataPass
from workers.protocol import BlockResult, Task
from workers.runtime.timeline import Timeline
from workers.storage.checkpoint import TRANSFORMERS_WEIGHTS
from workers.storage.headers import read_json
from workers.storage.interleaved import interleaved_key, is_interleaved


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
