"""One run of a job: plan, then start the workers, calibrate and export until that succeeds."""

import json
import time
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from orchestrator.api import needs_data, refuse_without_data
from orchestrator.base.progress import Progress, describe_loss, duration
from orchestrator.base.redaction import redact
from orchestrator.base.settings import Job
from orchestrator.cluster.pool import WorkerPool
from orchestrator.data.batches import default_batch_tokens, micro_batches
from orchestrator.data.rows import Selection
from orchestrator.data.samples import Inputs
from orchestrator.export import assemble
from orchestrator.export.destination import PAGE, REPORT, Destination
from orchestrator.export.finishing import (
    compression_figures,
    compression_notices,
    round_head,
    write_export,
)
from orchestrator.export.reading_back import checksums_by_workers
from orchestrator.export.verify import verify
from orchestrator.forecast.workload import shapes_of
from orchestrator.planning.bit_choice import Precisions, describe_choice
from orchestrator.planning.hub import ModelSource, name_of
from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.serving import require_servable, serving_sizes
from orchestrator.recipe import Recipe
from orchestrator.recipe.history import with_history
from orchestrator.report.page import render_page
from orchestrator.report.summary import (
    closing_summary,
    require_few_fallbacks,
    tokens_per_expert,
    warnings_about,
)
from orchestrator.run.calibration import Calibration
from orchestrator.run.fingerprint import Fingerprint, ModelPrint
from orchestrator.run.journal import Journal
from orchestrator.run.recovery import Restarts
from orchestrator.run.sizing import Sizing
from orchestrator.schedules.comparison import Comparison
from workers.errors import (
    OutOfMemory,
    SnapshotLost,
    WorkerCrashed,
    WorkerLost,
    size,
    some,
)
from workers.protocol import BlockResult, ModuleRecord, Task
from workers.runtime.device import library_versions
from workers.runtime.memory import peak_rss_bytes
from workers.runtime.timeline import Timeline

_WORTH_MOVING = 0.05  # of the device budget


class Run:
    def __init__(
        self,
        job: Job,
        recipe: Recipe,
        destination: Destination,
        pool: WorkerPool,
        progress: Progress,
        started: float,
    ) -> None:
        self._job, self._recipe, self._destination = job, recipe, destination
        self._pool, self._progress, self._started = pool, progress, started
        self._timeline = Timeline()
        self._timeline.seconds["start"] = time.perf_counter() - started
        self._restarts = Restarts(job.max_restarts)
        self._batch_tokens = 0  # chosen once the device is known
        self._token_bytes = 0.0  # that a forward takes there
        self._on_device = 0.0  # bytes of activations that are expected to stay there
        self._most_on_device = float("inf")
        self._head: dict[int, BlockResult] = {}

    def prepare(
        self, name: str, source: ModelSource, rows: Selection | None, eval_rows: Selection | None
    ) -> None:
        """Everything that may refuse the job before its workers are there."""
        job, destination = self._job, self._destination
        self._recipe = recipe = with_history(self._recipe, source.folder)
        if rows is None:
            refuse_without_data(recipe)
        self._schedule = job.schedule if recipe.calibrator else "pipeline"
        self._name = name_of(name, source)
        with self._timeline.phase("plan"):
            model_info = ModelInfo(source.folder, job.trust_remote_code, source.repo)
            calibrated = rows is not None and needs_data(recipe)
            model_info.check(model_info.encoder.small_examples(rows) if rows and calibrated else [])
            self._plan = plan = make_plan(model_info, recipe, job.compress)
            require_servable(plan, job.serve_tp)
            self._precisions = Precisions(plan, recipe) if recipe.target_bits else None
            self._samples = model_info.encode(rows, job.seq_len) if rows and calibrated else None
            judged = model_info.encode(eval_rows, job.seq_len) if eval_rows else None
            self._comparison = Comparison(model_info, judged) if judged else None
            destination.require_space(plan.output_bytes)
            # On a cluster, each worker fetches the shards that it needs.
            shards = {tensor.file.name for tensor in model_info.checkpoint.stored.values()}
            source.download(skipped=shards if job.address else ())
            self._open_journal(rows if calibrated else None)
        self._adopt(plan)
        self._resumed = len(self._journal.blocks)
        self._wanted = self._calibration.left[: job.max_blocks]
        self._announce(unused_data=rows is not None and not calibrated)
        for notice in source.notices:
            self._progress.notice(notice)
        for samples in filter(None, (self._samples, judged)):
            for notice in samples.notices:
                self._progress.notice(notice)

    def execute(self) -> dict[str, Any]:
        with self._progress.log_to(self._destination.log):
            while (report := self._attempt()) is None:
                with self._timeline.phase("start"):
                    self._pool.restart()
        if report["status"] == "complete":
            self._destination.publish()
            self._progress.say(closing_summary(report, self._job.out))
        return report

    def _attempt(self) -> dict[str, Any] | None:
        """None if it failed in a way that new workers may get past."""
        try:
            with self._timeline.phase("start"):
                self._start_workers()
            if self._precisions is not None:
                with self._timeline.phase("measure"):
                    self._choose_bits(self._precisions)
            with self._timeline.phase("calibrate"):
                self._calibrate()
            return self._pause() if self._calibration.left else self._export()
        except OutOfMemory as error:
            self._free_memory(error)
        except SnapshotLost as error:
            self._progress.notice(f"saved activations are computed again, as {error}")
            self._destination.drop_activations()
        except (WorkerLost, WorkerCrashed) as error:
            self._restarts.allow(error, len(self._journal.blocks))
            self._progress.notice(
                f"restart {len(self._restarts.causes)}: {self._restarts.causes[-1]}"
            )
        return None

    def _adopt(self, plan: Plan) -> None:
        self._plan = plan
        self._calibration = Calibration(
            self._pool, plan, self._schedule, self._destination, self._journal, self._progress
        )

    def _choose_bits(self, precisions: Precisions) -> None:
        """Once for a run: the journal keeps the choice that its committed blocks follow."""
        journal, known = self._journal, self._plan.notices
        if "precisions" not in journal.notes:
            assert self._samples is not None
            task = self._task
            journal.note(
                precisions=precisions.choose(self._pool, task.model, self._samples, self._progress)
            )
        bits = {name: each["bits"] for name, each in journal.notes["precisions"].items()}
        self._adopt(make_plan(self._plan.model_info, self._recipe, self._job.compress, bits))
        self._precisions = None
        self._progress.say(describe_choice(self._plan, bits))
        for notice in (each for each in self._plan.notices if each not in known):
            self._progress.notice(notice)

    def _open_journal(self, rows: Selection | None) -> None:
        model = ModelPrint(self._plan.model_info)
        fingerprint = Fingerprint(
            model=model,
            plan=self._plan,
            recipe=self._recipe,
            schedule=self._schedule,
            rows=rows,
            samples=self._samples,
        )
        destination = self._destination
        self._journal = journal = Journal(
            destination.journal, destination.partial, fingerprint, self._job.overwrite
        )
        if not journal.blocks:
            destination.drop_activations()
        if "contents" not in journal.notes:
            model.when_read(lambda digest: journal.note(contents=digest))

    def _start_workers(self) -> None:
        job, recipe, plan, pool = self._job, self._recipe, self._plan, self._pool
        pool.start(job, self._destination.scratch)
        self._task = Task(
            model=plan.model_info.spec(pool.compute_dtype(job, plan.model_info.checkpoint.dtype)),
            solver=plan.solver,
            method=recipe.method,
            correction=recipe.correction and plan.uses_hessians,
            storage=plan.storage,
            folder=self._destination.partial,
            sparse_format=plan.sparse_format,
            prunes=recipe.sparsity is not None,
        )
        for notice in pool.notices:
            self._progress.notice(notice)
        self._size_job()
        self._note_conditions()
        self._destination.clear(keep=self._journal.files)
        self._direct = pool.everyone("open_uploader", self._destination.open_inbox())
        nodes = len({slot.node for slot in pool.slots()})
        self._progress.say(f"workers: {pool.size} x {pool.device} on {nodes} node(s)")

    def _size_job(self) -> None:
        """Choose the micro-batch, once for a run, and the room for activations on the device."""
        pool = self._pool
        sizing = Sizing(pool, self._plan, self._task, self._schedule, self._batches)
        if not self._batch_tokens:
            earlier = self._journal.notes.get("conditions", {})
            chosen = self._job.batch_tokens or earlier.get("batch_tokens")
            for caution in sizing.require_fit(chosen or default_batch_tokens(pool.device)):
                self._progress.notice(caution)
            self._token_bytes = sizing.measure()
            self._batch_tokens = chosen or sizing.batch_tokens(self._token_bytes)
        memory = sizing.memory(self._batch_tokens, self._token_bytes)
        room = min(memory.device_room, self._most_on_device)
        self._on_device = min(room, memory.activations.device)
        self._task = replace(self._task, device_activations=int(room))

    def _note_conditions(self) -> None:
        """These decide the last bits of the result."""
        facts = self._pool.facts
        now = {
            "device": self._pool.device,
            "threads": facts[0].threads,
            "dtype": str(self._task.model.dtype).removeprefix("torch."),
            "batch_tokens": self._batch_tokens,
        }
        before = self._journal.notes.get("conditions", now) if self._journal.blocks else now
        if changes := [
            f"{k} {before.get(k)}, now {now[k]}" for k in now if before.get(k) != now[k]
        ]:
            self._progress.say(f"earlier blocks were done with {'; '.join(changes)}")
        self._journal.note(conditions=now)
        if others := [
            str(r) for r, each in enumerate(facts) if each.versions != library_versions()
        ]:
            self._progress.notice(
                f"workers {some(others)} have other library versions than the driver; see "
                "`shardline doctor`"
            )

    def _batches(self, tokens: int | None = None) -> list[Inputs]:
        if self._samples is None or not self._recipe.calibrator:
            return []
        tokens = tokens or self._batch_tokens
        # A run that began without padding keeps its micro-batches, and so its snapshots.
        unpadded = micro_batches(self._samples, tokens, False)
        if not self._plan.pads or self._calibration.has_snapshots(self._task, unpadded):
            return unpadded
        return micro_batches(self._samples, tokens, True)

    def _free_memory(self, error: OutOfMemory) -> None:
        """Activations leave the device first, as that changes no result and loses no snapshot."""
        if self._on_device and self._on_device > _WORTH_MOVING * self._pool.budgets[0].device:
            self._most_on_device = self._on_device / 2
            self._progress.notice(
                f"a worker ran out of memory, so only {size(self._most_on_device)} of activations "
                "stay on the device"
            )
            return
        several = [rows * length for rows, length in shapes_of(self._batches()) if rows > 1]
        if not several:
            raise OutOfMemory(
                f"{error}\nThe micro-batch is down to one row. Use a smaller --device-memory, so "
                "that less is prefetched, a shorter --seq-len, or a larger device"
            ) from None
        self._batch_tokens = max(several) // 2
        self._progress.notice(
            f"a worker ran out of memory, so micro-batches are cut to {self._batch_tokens} tokens"
        )

    def _calibrate(self) -> None:
        matrices, allowed = len(self._plan.matrices), self._recipe.max_fallbacks
        if wanted := [index for index in self._wanted if index not in self._journal.blocks]:
            failed: list[ModuleRecord] = []
            for result in self._calibration.run(self._task, self._batches(), wanted, self._started):
                failed += [module for module in result.modules if module.fallback]
                require_few_fallbacks(failed, matrices, allowed)
        require_few_fallbacks(self._modules, matrices, allowed)
        warnings = warnings_about(self._modules, self._recipe.largest_damping)
        for warning in warnings + compression_notices(self._modules):
            self._progress.notice(warning)

    def _export(self) -> dict[str, Any]:
        pool, folder = self._pool, self._task.folder
        with self._timeline.phase("export"):
            self._head = round_head(pool, self._plan, self._task, self._destination)
            blocks = self._journal.blocks | self._head
            weights, left = write_export(pool, self._plan, self._recipe, blocks, self._destination)
        if left:
            self._progress.notice(f"not copied, as other weights or broken links: {some(left)}")
        extra: dict[str, Any] = {"output_bytes": weights.nbytes}
        extra["shards"] = [asdict(shard) for shard in weights.shards]
        with self._timeline.phase("verify"):
            assemble.write_json(folder / REPORT, extra)
            verify(folder, partial(checksums_by_workers, pool, self._direct))
        if self._comparison is not None:
            with self._timeline.phase("evaluate"):
                extra["evaluation"] = self._evaluate(self._comparison)
        report = self._report("complete") | extra
        assemble.write_json(folder / REPORT, report)
        assemble.write_text(folder / PAGE, render_page(report))
        return report

    def _pause(self) -> dict[str, Any]:
        done, left = len(self._wanted), len(self._calibration.left)
        at_once = self._pool.size if self._schedule == "pipeline" else 1
        rounds, more = -(-done // at_once), -(-left // at_once)
        projected = self._timeline.seconds["calibrate"] / rounds * more
        self._progress.say(
            f"stopped after {done} blocks; the other {left} would take about "
            f"{duration(projected)}. Run the command without --max-blocks to go on"
        )
        return self._report("partial") | {"projected_seconds": round(projected, 1)}

    def _evaluate(self, comparison: Comparison) -> dict[str, Any]:
        export, dtype = comparison.admit(self._task.folder), self._task.model.dtype
        figures = comparison.run(self._pool, export, dtype, self._batch_tokens, self._progress)
        self._progress.say(describe_loss(figures))
        return figures

    def _announce(self, unused_data: bool) -> None:
        plan, say = self._plan, self._progress.say
        say(
            f"{self._name}: {len(plan.matrices)} matrices in {len(plan.blocks)} blocks, "
            f"{self._recipe.summary}"
        )
        if self._samples is not None:
            say(
                "data: {rows} rows, {tokens} tokens; {cut} cut, {skipped} skipped".format(
                    **self._samples.counts()
                )
            )
            self._progress.show(plan.model_info.encoder.preview(self._samples))
        if unused_data:
            self._progress.notice("plain rounding does not use the calibration data")
        for notice in plan.notices:
            self._progress.notice(notice)
        for fix in self._journal.outdated_by:
            self._progress.notice(
                f"the unfinished run's blocks are done again, as they predate the fix {fix.name}: "
                f"{fix.summary}"
            )
        if self._journal.damaged:
            self._progress.notice(f"damaged shards: blocks {self._journal.damaged} are done again")
        if self._journal.blocks:
            say(f"resuming: {len(self._journal.blocks)} blocks are already done")

    @property
    def _modules(self) -> list[ModuleRecord]:
        results = self._journal.blocks | self._head
        return [module for index in sorted(results) for module in results[index].modules]

    def _report(self, status: str) -> dict[str, Any]:
        workers = self._pool.everyone("summary")
        for worker, slot, direct in zip(workers, self._pool.slots(), self._direct, strict=True):
            worker |= {"node": slot.node[:8] or "driver", "reaches_output": direct}
            for notice in worker.pop("notices"):
                self._progress.notice(f"worker {worker['rank']}: {notice}")
        seconds = {**self._timeline.seconds, "total": time.perf_counter() - self._started}
        stored = self._plan.model_info.checkpoint.stored
        report = {
            "format": 1,
            "status": status,
            "model": self._name,
            "versions": library_versions(),
            "recipe": self._recipe.model_dump(mode="json"),
            "trust_remote_code": self._job.trust_remote_code,
            "schedule": self._schedule,
            "dtype": str(self._task.model.dtype).removeprefix("torch."),
            "batch_tokens": self._batch_tokens,
            "data": self._samples and self._samples.counts(),
            "loads_in_transformers": self._plan.transformers_problem is None,
            "notices": self._progress.notices,
            "resumed_blocks": self._resumed,
            "replayed_blocks": self._calibration.replayed,
            "restarts": list(map(redact, self._restarts.causes)),
            "serve_tp": serving_sizes(self._plan),
            "seconds": {phase: round(value, 3) for phase, value in seconds.items()},
            "driver_peak_rss_bytes": peak_rss_bytes(),
            "workers": workers,
            "source_bytes": sum(tensor.nbytes for tensor in stored.values()),
            **compression_figures(self._plan, self._modules),
            "precisions": self._journal.notes.get("precisions"),
            "smoothed": [fold.source for block in self._plan.blocks for fold in block.folds],
            "tokens_per_expert": tokens_per_expert(self._modules),
            "modules": [asdict(module) for module in self._modules],
        }
        return json.loads(json.dumps(report))  # the same types as a reader of the file gets
