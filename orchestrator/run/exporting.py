"""The end of a run: its committed blocks become an export, which is checked and reported on."""

from functools import partial
from typing import Any

from orchestrator.base.progress import describe_loss
from orchestrator.cluster.pool import WorkerPool
from orchestrator.export import finishing
from orchestrator.export.assemble import write_json, write_text
from orchestrator.export.destination import PAGE, REPORT
from orchestrator.export.mtp import round_mtp
from orchestrator.export.verify import verify
from orchestrator.planning.export_config import MISREAD, TRANSFORMERS_MISREADS
from orchestrator.planning.source import ModelSource
from orchestrator.report.page import render_page
from orchestrator.run.card import write_card
from orchestrator.run.gate import is_past_gate, require_within_gate
from orchestrator.run.preparation import PreparedJob
from orchestrator.schedules.finite import require_finite
from workers.protocol import BlockResult, Task
from workers.runtime.timeline import Timeline
from workers.storage.checkpoint import TRANSFORMERS_WEIGHTS
from workers.storage.headers import read_json


def check_copied_tensors(prepared: PreparedJob, pool: WorkerPool) -> None:
    """Those outside the blocks are written last, so a NaN there would show only after all work."""
    if prepared.journal.blocks:
        return  # it was done before the first of them
    plan = prepared.plan
    in_blocks = {key for block in plan.blocks for key in (*block.copied, *block.replaced)}
    require_finite(pool, plan.model_info, plan.model_info.checkpoint.tensors.keys() - in_blocks)


class Exporter:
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

    def round_head(self) -> dict[int, BlockResult]:
        plan = self._prepared.plan
        with self._timeline.phase("export"):
            return finishing.round_head(self._pool, plan, self._task, self._destination)

    def round_mtp(self) -> dict[int, BlockResult]:
        plan = self._prepared.plan
        blocks = self._prepared.journal.blocks
        with self._timeline.phase("export"):
            return round_mtp(self._pool, plan, self._task, self._destination, blocks)

    def assemble(self, blocks: dict[int, BlockResult]) -> dict[str, Any]:
        """Returns the report's entries on the export's files."""
        plan = self._prepared.plan
        with self._timeline.phase("export"):
            return finishing.write_export(self._pool, plan, blocks, self._destination)

    def verify(self, files: dict[str, Any], reach_output: list[bool]) -> None:
        with self._timeline.phase("verify"):
            write_json(self._folder / REPORT, files)
            checksums = partial(finishing.checksums_by_workers, self._pool, reach_output)
            self._export = self._destination.as_model(each["file"] for each in files["shards"])
            notices = verify(self._export, checksums)["notices"]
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
        """With the card. Raises `RunError` after that if the loss is past `--max-kl`."""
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
