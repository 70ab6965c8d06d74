"""One run of a job: plan, schedule, record, export."""

import hashlib
import json
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from orchestrator.cluster.crew import Crew
from orchestrator.data.batches import default_batch_tokens, micro_batches
from orchestrator.data.rows import Selection
from orchestrator.export import assemble
from orchestrator.export.destination import Destination
from orchestrator.export.verify import verify
from orchestrator.journal import Journal
from orchestrator.plan import make_plan
from orchestrator.progress import Progress, describe_loss, duration
from orchestrator.recipe import Recipe
from orchestrator.report import require_few_fallbacks, tokens_per_expert, warnings_about
from orchestrator.schedules.comparison import Comparison
from orchestrator.schedules.pipeline import run_pipeline
from orchestrator.schedules.sequential import run_sequential
from orchestrator.settings import Job
from orchestrator.survey import Survey
from orchestrator.weights_map import GlobalWeightsMap
from workers.compress.solver import SolverSettings
from workers.errors import RunError, size, some
from workers.memory import peak_rss_bytes
from workers.passes.results import ModuleRecord, Task
from workers.timeline import Timeline


class Run:
    def __init__(
        self,
        job: Job,
        recipe: Recipe,
        destination: Destination,
        crew: Crew,
        progress: Progress,
        started: float,
    ) -> None:
        self._job, self._recipe, self._destination = job, recipe, destination
        self._crew, self._progress, self._started = crew, progress, started
        self._timeline = Timeline()
        self._timeline.seconds["start"] = time.perf_counter() - started
        self._schedule = job.schedule if recipe.method == "gptq" else "pipeline"

    def prepare(
        self, name: str, folder: Path, rows: Selection | None, eval_rows: Selection | None
    ) -> None:
        """Everything that may still refuse the job."""
        job, recipe, crew = self._job, self._recipe, self._crew
        self._name = folder.name if Path(name).expanduser().is_dir() else name
        with self._timeline.phase("plan"):
            survey = Survey(folder, job.trust_remote_code)
            calibrated = rows is not None and recipe.method == "gptq"
            survey.check(survey.encoder.small_examples(rows) if rows and calibrated else [])
            self._plan = plan = make_plan(survey, recipe, job.compress)
            self._samples = survey.encode(rows, job.seq_len) if rows and calibrated else None
            self._comparison = (
                Comparison(survey, survey.encode(eval_rows, job.seq_len)) if eval_rows else None
            )
            self._destination.require_space(plan.output_bytes)
        with self._timeline.phase("start"):
            crew.start(job, self._destination.scratch)
        self._task = Task(
            model=survey.spec(crew.compute_dtype(job, survey.checkpoint.dtype)),
            solver=SolverSettings(
                grid=plan.grid, damping=recipe.damping, negative_scales=recipe.negative_scales
            ),
            method=recipe.method,
            correction=recipe.correction,
            storage=plan.storage,
            folder=self._destination.partial,
        )
        self._batch_tokens = job.batch_tokens or default_batch_tokens(crew.device)
        self._journal = Journal(
            self._destination.journal, self._task.folder, self._fingerprint(), job.overwrite
        )
        self._destination.clear(keep=self._journal.files)
        self._announce(unused_data=rows is not None and not calibrated)

    def execute(self) -> dict[str, Any]:
        left = [b.index for b in self._plan.blocks if b.index not in self._journal.blocks]
        wanted = left[: self._job.max_blocks]
        self._resumed = len(self._journal.blocks)
        if wanted:
            with self._timeline.phase("calibrate"):
                self._calibrate(wanted)
        require_few_fallbacks(self._modules, len(self._plan.matrices), self._recipe.max_fallbacks)
        for warning in warnings_about(self._modules, self._recipe.damping):
            self._progress.notice(warning)
        if len(wanted) < len(left):
            return self._pause(len(wanted), len(left) - len(wanted))
        return self._export()

    def _calibrate(self, wanted: list[int]) -> None:
        plan, crew = self._plan, self._crew
        batches = (
            micro_batches(self._samples, self._batch_tokens, plan.pads) if self._samples else []
        )
        if self._schedule == "pipeline":
            results, at_once = (
                run_pipeline(crew, self._task, plan.blocks, wanted, batches),
                crew.size,
            )
        else:
            done = dict(self._journal.blocks)
            results, at_once = (
                run_sequential(crew, self._task, plan.blocks, wanted, batches, done),
                1,
            )
        failed: list[ModuleRecord] = []
        with self._progress.blocks(
            "quantized", len(plan.blocks), self._resumed, at_once
        ) as advance:
            for result in results:
                failed += [module for module in result.modules if module.fallback]
                require_few_fallbacks(failed, len(plan.matrices), self._recipe.max_fallbacks)
                self._journal.commit(result)
                advance()

    def _export(self) -> dict[str, Any]:
        plan, survey, folder = self._plan, self._plan.survey, self._task.folder
        with self._timeline.phase("export"):
            weights = GlobalWeightsMap(survey.checkpoint)
            weights.drop(survey.tied_copies())
            for block in plan.blocks:
                weights.drop(block.replaced)
                weights.commit(folder, self._journal.blocks[block.index].shards)
            if lost := [
                s
                for s in plan.matrices
                if not {f"{s}.weight", f"{s}.weight_packed"} & weights.keys()
            ]:
                raise RunError(f"no worker wrote {some(lost)}")
            quantized = [p.name for block in plan.blocks for p in block.projections]
            schemes = [] if plan.storage == "plain" else [plan.scheme]
            if left := assemble.complete(self._crew, survey, weights, folder, schemes, quantized):
                self._progress.notice(f"not copied, as other weights or broken links: {some(left)}")
            assemble.write_text(folder / "recipe.yaml", self._recipe.to_yaml())
        extra: dict[str, Any] = {"output_bytes": weights.nbytes}
        extra["shards"] = [asdict(shard) for shard in weights.shards]
        with self._timeline.phase("verify"):
            assemble.write_json(folder / assemble.REPORT, extra)
            verify(folder)
        if self._comparison is not None:
            with self._timeline.phase("evaluate"):
                extra["evaluation"] = self._evaluate(self._comparison)
        report = self._report("complete") | extra
        assemble.write_json(folder / assemble.REPORT, report)
        self._destination.publish()
        self._progress.say(
            f"wrote {self._job.out}: {size(report['source_bytes'])} to {size(weights.nbytes)} "
            f"in {duration(report['seconds']['total'])}"
        )
        return report

    def _pause(self, done: int, left: int) -> dict[str, Any]:
        projected = self._timeline.seconds["calibrate"] / done * left
        self._progress.say(
            f"stopped after {done} blocks; the other {left} would take about "
            f"{duration(projected)}. Run the command without --max-blocks to go on"
        )
        return self._report("partial") | {"projected_seconds": round(projected, 1)}

    def _evaluate(self, comparison: Comparison) -> dict[str, Any]:
        export, dtype = comparison.admit(self._task.folder), self._task.model.dtype
        figures = comparison.run(self._crew, export, dtype, self._batch_tokens, self._progress)
        self._progress.say(describe_loss(figures))
        return figures

    def _announce(self, unused_data: bool) -> None:
        plan, say, crew = self._plan, self._progress.say, self._crew
        say(
            f"{self._name}: {len(plan.matrices)} matrices in {len(plan.blocks)} blocks, "
            f"{self._recipe.scheme} by {self._recipe.method}, on {crew.size} x {crew.device}"
        )
        if self._samples is not None:
            say(
                "data: {rows} rows, {tokens} tokens; {cut} cut, {skipped} skipped".format(
                    **self._samples.counts()
                )
            )
        if unused_data:
            self._progress.notice("plain rounding does not use the calibration data")
        for notice in plan.notices:
            self._progress.notice(notice)
        if self._journal.damaged:
            self._progress.notice(f"damaged shards: blocks {self._journal.damaged} are done again")
        if self._journal.blocks:
            say(f"resuming: {len(self._journal.blocks)} blocks are already done")

    def _fingerprint(self) -> dict[str, Any]:
        checkpoint = self._plan.survey.checkpoint
        files = sorted({tensor.file for tensor in checkpoint.stored.values()})
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        return {
            "model": hashlib.sha256(json.dumps([checkpoint.config, stamps]).encode()).hexdigest(),
            "data": self._samples and self._samples.digest(),
            "schedule": self._schedule,
            "storage": self._plan.storage,
            **self._recipe.model_dump(mode="json", exclude={"max_fallbacks"}),
        }

    @property
    def _modules(self) -> list[ModuleRecord]:
        results = (self._journal.blocks[index] for index in sorted(self._journal.blocks))
        return [module for result in results for module in result.modules]

    def _report(self, status: str) -> dict[str, Any]:
        workers = self._crew.everyone("summary")
        for worker in workers:
            for notice in worker.pop("notices"):
                self._progress.notice(f"worker {worker['rank']}: {notice}")
        seconds = {**self._timeline.seconds, "total": time.perf_counter() - self._started}
        stored = self._plan.survey.checkpoint.stored
        report = {
            "format": 1,
            "status": status,
            "model": self._name,
            "versions": {
                name: version(name) for name in ("torch", "transformers", "compressed-tensors")
            },
            "recipe": self._recipe.model_dump(mode="json"),
            "schedule": self._schedule,
            "dtype": str(self._task.model.dtype).removeprefix("torch."),
            "batch_tokens": self._batch_tokens,
            "data": self._samples and self._samples.counts(),
            "loads_in_transformers": self._plan.transformers_problem is None,
            "notices": self._progress.notices,
            "resumed_blocks": self._resumed,
            "seconds": {phase: round(value, 3) for phase, value in seconds.items()},
            "driver_peak_rss_bytes": peak_rss_bytes(),
            "workers": workers,
            "source_bytes": sum(tensor.nbytes for tensor in stored.values()),
            "tokens_per_expert": tokens_per_expert(self._modules),
            "modules": [asdict(module) for module in self._modules],
        }
        return json.loads(json.dumps(report))  # the same types as a reader of the file gets
