"""One run of a job: start the workers, calibrate and export, and restart after a failure."""

import json
import time
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.base.progress import Progress, duration
from orchestrator.base.secrets import redact
from orchestrator.cluster.pool import WorkerPool, WorkersChange
from orchestrator.export.output import Output
from orchestrator.report import summary
from orchestrator.run.calibration import Calibration
from orchestrator.run.choices import Choices, Sizing, compute_dtype, cut_into_segments, name_of
from orchestrator.run.exporting import Exporter, check_copied_tensors
from orchestrator.run.preparation import (
    PlannedJob,
    PreparedJob,
    ShardsDamaged,
    accept_touched_source,
    prepare,
    require_sound_shards,
    require_untouched_source,
)
from orchestrator.run.retry import job_record
from orchestrator.run.saved_state import Guiding
from orchestrator.run.upgrade import upgrade_blocks
from workers.errors import (
    ClusterLost,
    GuidanceLost,
    OutOfMemory,
    RunError,
    SnapshotLost,
    SourceChanged,
    WorkerCrashed,
    WorkerLost,
    first_line,
    is_disk_full,
    some,
)
from workers.io import store
from workers.protocol import BlockResult, ModuleRecord, Task
from workers.runtime.device import library_versions
from workers.runtime.machine import peak_rss_bytes
from workers.runtime.timeline import Timeline

_REPEATS = 3  # a worker may be lost this often with no block finished in between
_EXPLAINED = (WorkerLost, WorkersChange, ClusterLost, OutOfMemory, SourceChanged, ShardsDamaged)


class Restarts:
    def __init__(self, most: int) -> None:
        self._most = most
        self.causes: list[str] = []
        self._streak: list[str] = []
        self._mark: int | None = None

    def allow(self, error: RunError, blocks_done: int, is_one_device: bool = False) -> None:
        """Count a restart, or raise with the cause if there is no use in another.

        If it `is_one_device` that has failed, a later attempt can leave that out.
        """
        cause = first_line(error)
        if blocks_done != self._mark or is_one_device:
            self._streak = []
            self._mark = blocks_done
        crashed_alike = isinstance(error, WorkerCrashed) and cause in self._streak
        self._streak += [] if is_one_device else [cause]
        if crashed_alike or len(self._streak) >= _REPEATS:
            why = f"it failed {len(self._streak)} times at the same point"
        elif len(self.causes) >= self._most:
            why = f"--max-restarts allows {self._most} restarts"
        else:
            self.causes.append(cause)
            return
        kind = type(error)
        raise kind(f"{error}\nThe run stops, as {why}. The same command resumes it") from None


def run_job(
    planned: PlannedJob,
    destination: Output,
    progress: Progress,
    pool: WorkerPool,
    timeline: Timeline,
    started: float,
) -> dict[str, Any]:
    """Run a job until it is complete or paused, and return its report."""

    def checksums(paths: list[Path]) -> list[str]:
        try:
            return pool.checksums(paths)
        except (WorkerLost, WorkerCrashed):  # there is no run yet that could restart
            pool.restart()
            return store.checksums(paths)

    with timeline.phase("plan"):
        prepared = prepare(planned, destination, progress, checksums)
    return Run(prepared, pool, timeline, started).execute()


class Run:
    _task: Task  # set once the workers have started

    def __init__(
        self, prepared: PreparedJob, pool: WorkerPool, timeline: Timeline, started: float
    ) -> None:
        self._prepared = prepared
        self._pool = pool
        self._timeline = timeline
        self._started = started
        self._job = prepared.job
        self._journal = prepared.journal
        self._destination = prepared.destination
        self._progress = prepared.progress
        self._restarts = Restarts(self._job.max_restarts)
        self._sizing = Sizing(prepared, pool)
        self._source = prepared.fingerprint.source
        self._choices = Choices(prepared, pool)
        self._guiding = Guiding(prepared, pool, started)
        self._calibration = Calibration(prepared, pool, self._guiding, started)
        self._resumed = set(self._journal.blocks)
        self._wanted = prepared.unfinished[: self._job.max_blocks]
        self._head: dict[int, BlockResult] = {}
        self._changes: list[str] = []  # of the workers, for which nothing had failed
        self._calibrated_by: list[dict[str, Any]] = []  # if some of them were given back
        pool.can_restart = True
        pool.files.checksums = self._source.checksums

    def execute(self) -> dict[str, Any]:
        """Returns the report. A complete export has yet to be published."""
        with self._progress.log_to(self._destination.log), self._source.hashing_in_background():
            while (report := self._attempt()) is None:
                with self._timeline.phase("start"):
                    self._pool.restart()
        return report

    def _attempt(self) -> dict[str, Any] | None:
        """None if it failed in a way that new workers may get past."""
        try:
            with self._timeline.phase("start"):
                accept_touched_source(self._prepared, self._pool)
                self._start_workers()
                check_copied_tensors(self._prepared, self._pool)
            if self._prepared.plan.pruning is not None:
                with self._timeline.phase("score"):
                    self._task = self._choices.experts(self._task, self._sizing.batch_tokens)
            if self._prepared.plan.open_target is not None:
                with self._timeline.phase("measure"):
                    self._choices.bits(self._task, self._sizing.batch_tokens)
            if self._prepared.plan.recipe.guided and self._prepared.unfinished:
                with self._timeline.phase("sweep"):
                    self._task = self._guiding.guided(self._task, self._sizing.batches())
            with self._timeline.phase("calibrate"):
                self._calibrate()
            if self._pool.given_back:  # the others cannot form a ring without them
                self._calibrated_by = self._worker_reports()
                return None
            if self._prepared.unfinished:
                return self._pause()
            return self._export()
        except OutOfMemory as error:
            self._progress.notice(f"a worker ran out of memory, so {self._sizing.shrink(error)}")
        except SnapshotLost as error:
            self._progress.notice(f"saved activations are computed again, as {error}")
            self._destination.drop_state(self._destination.activations)
        except GuidanceLost as error:
            self._count_restart(error)
            self._destination.drop_state(self._destination.guidance)
        except ShardsDamaged as error:
            self._progress.notice(str(error))
            self._wanted = sorted({*self._wanted, *(self._resumed - self._journal.blocks.keys())})
            self._resumed.intersection_update(self._journal.blocks)
        except SourceChanged as error:
            if self._source.repo is not None:  # it has no checksums to tell a touch from a change
                raise
            self._journal.note(**self._source.record())
            self._count_restart(error)
        except WorkersChange as change:
            self._changes.append(str(change))
            self._progress.say(str(change))
        except (WorkerLost, WorkerCrashed) as error:
            verdict = self._pool.blame()
            self._count_restart(error, verdict.is_one_device)
            if verdict.left_out:
                self._progress.notice(f"{verdict.left_out} keeps failing, and is left out")
        return None

    @contextmanager
    def _suspecting_shards(self) -> Iterator[None]:
        """An export may fail in any way on an earlier run's damaged shard, as `verify` does."""
        try:
            yield
        except _EXPLAINED:
            raise
        except Exception as error:
            if not is_disk_full(error):
                require_sound_shards(self._prepared, self._pool, sorted(self._resumed))
            raise

    def _count_restart(self, error: RunError, is_one_device: bool = False) -> None:
        self._restarts.allow(error, len(self._journal.blocks), is_one_device)
        causes = self._restarts.causes
        self._progress.notice(f"restart {len(causes)}: {causes[-1]}")

    def _start_workers(self) -> None:
        pool = self._pool
        plan = self._prepared.plan
        cut_into_segments(self._prepared, pool.nodes)
        pool.start(self._job, self._destination.scratch, self._prepared.schedule.groups)
        pool.serve(plan.model_info.listing())
        dtype = compute_dtype(self._prepared, pool)
        self._progress.notice(*pool.notices)
        self._task = self._sizing.fit(plan.task(dtype, self._destination.partial))
        self._note_conditions()
        self._prepared.admit()
        inbox = self._destination.open_inbox()
        self._reach_output = pool.open_output(
            self._destination.partial, inbox, self._destination.bucket
        )
        require_untouched_source(self._prepared)
        nodes = len(set(pool.nodes))
        self._progress.say(f"workers: {pool.size} x {pool.device} on {nodes} node(s)")

    def _note_conditions(self) -> None:
        """These decide the last bits of the result."""
        facts = self._pool.facts
        now = {
            "device": self._pool.device,
            "threads": facts[0].threads,
            "dtype": name_of(self._task.model.dtype),
            "batch_tokens": self._sizing.batch_tokens,
        }
        before = (self._journal.blocks and self._journal.conditions) or now
        changes = [f"{k} {before.get(k)}, now {now[k]}" for k in now if before.get(k) != now[k]]
        if changes:
            self._progress.say(f"earlier blocks were done with {'; '.join(changes)}")
        self._journal.note(conditions=now)
        others = [str(r) for r, each in enumerate(facts) if each.versions != library_versions()]
        if others:
            self._progress.notice(
                f"workers {some(others)} have other library versions than the driver; see "
                "`shardline doctor`"
            )

    def _calibrate(self) -> None:
        plan = self._prepared.plan
        if wanted := [index for index in self._wanted if index not in self._journal.blocks]:
            self._calibration.run(self._task, self._sizing.batches(), wanted)
        summary.require_few_fallbacks(self._modules, len(plan.matrices), plan.recipe.max_fallbacks)
        self._progress.notice(*summary.warnings_about(self._modules, plan.recipe.largest_damping))
        if plan.recipe.tune:
            self._progress.say(summary.describe_tuning(self._modules))

    def _export(self) -> dict[str, Any]:
        self._prepared.take_folder()
        exporter = Exporter(self._prepared, self._pool, self._timeline, self._task)
        with self._suspecting_shards():
            with self._timeline.phase("export"):
                upgrade_blocks(self._prepared, self._pool, self._resumed)
            self._destination.begin_export(keep=self._journal.files)
            self._head = exporter.round_head_and_mtp()
            extra = exporter.assemble(self._journal.blocks | self._head)
            exporter.verify(extra)
        extra |= exporter.evaluate(self._sizing.batch_tokens)
        require_untouched_source(self._prepared)  # the last of the source has now been read
        report = self._report("complete") | extra
        exporter.write_report(report)
        return report

    def _pause(self) -> dict[str, Any]:
        self._source.linger()
        require_untouched_source(self._prepared)
        done = len(self._wanted)
        left = len(self._prepared.unfinished)
        rounds = partial(self._prepared.schedule.rounds, nodes=self._pool.nodes)
        each = self._timeline.seconds["calibrate"] / rounds(self._wanted)
        projected = each * rounds(self._prepared.unfinished)
        self._progress.say(
            f"stopped after {done} blocks; the other {left} would take about "
            f"{duration(projected)}. Run the command without --max-blocks to go on"
        )
        return self._report("partial") | {"projected_seconds": round(projected, 1)}

    @property
    def _modules(self) -> list[ModuleRecord]:
        results = self._journal.blocks | self._head
        return [module for index in sorted(results) for module in results[index].modules]

    def _worker_reports(self) -> list[dict[str, Any]]:
        cuts = self._prepared.schedule.cuts
        slots = self._pool.slots()
        workers = self._pool.summaries()
        for rank, worker in workers.items():
            worker["node"] = slots[rank].node[:8] or "driver"
            worker["reaches_output"] = self._reach_output[rank]
            worker["segments"] = sorted({bisect(cuts, each["block"]) for each in worker["traffic"]})
            self._progress.notice(*(f"worker {rank}: {each}" for each in worker.pop("notices")))
        return list(workers.values())

    def _report(self, status: str) -> dict[str, Any]:
        prepared = self._prepared
        latest = self._worker_reports()
        workers = self._calibrated_by or latest
        cuts = prepared.schedule.cuts
        seconds = {**self._timeline.seconds, "total": time.perf_counter() - self._started}
        report = {
            "format": 1,
            "status": status,
            "model": prepared.name,
            "command": prepared.command,
            "versions": summary.versions(),
            "trust_remote_code": self._job.trust_remote_code,
            "schedule": prepared.schedule.name,
            "cuts": cuts,
            "dtype": name_of(self._task.model.dtype),
            "batch_tokens": self._sizing.batch_tokens,
            "data": prepared.samples and prepared.samples.counts(),
            "notices": self._progress.notices,
            "resumed_blocks": len(self._resumed),
            "replayed_blocks": self._calibration.replayed,
            "swept_blocks": self._guiding.swept,
            "restarts": list(map(redact, self._restarts.causes)),
            "seconds": {phase: round(value, 3) for phase, value in seconds.items()},
            "driver_peak_rss_bytes": peak_rss_bytes(),
            "workers": workers,
            "worker_changes": self._changes,
            "job": job_record(prepared),
            "precisions": self._journal.notes.get("precisions"),
            "pruned_experts": self._journal.notes.get("pruned_experts"),
            **summary.model_figures(prepared.plan, self._modules),
        }
        return json.loads(json.dumps(report))  # the same types as a reader of the file gets
