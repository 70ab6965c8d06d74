"""Choosing a run's segments once, so that it resumes with the same cuts on any number of nodes."""

from collections.abc import Sequence

import torch

from orchestrator.data.batches import micro_batches
from orchestrator.forecast.workload import shapes_of
from orchestrator.run.preparation import PreparedJob
from orchestrator.schedules.segments import segments_of
from orchestrator.schedules.sequential import Sequential


def cut_into_segments(prepared: PreparedJob, nodes: Sequence[str]) -> None:
    """`nodes` are the workers' nodes, by rank."""
    if not isinstance(prepared.schedule, Sequential) or prepared.samples is None:
        return
    journal = prepared.journal
    asked = prepared.job.segments
    if "cuts" in journal.notes:
        prepared.schedule = Sequential(tuple(journal.notes["cuts"]))
    elif not journal.blocks:  # else the run began before there were segments, and stays one
        rows = shapes_of(micro_batches(prepared.samples, 1, pad=False))
        workload = prepared.schedule.workload(prepared.plan, torch.bfloat16, rows)
        prepared.schedule = Sequential().segmented(workload, len(set(nodes)), asked)
        journal.note(cuts=list(prepared.schedule.cuts))
    cuts = prepared.schedule.cuts
    if asked not in (None, len(cuts)):
        prepared.progress.notice(
            f"--segments {asked} is not used: the unfinished run keeps its {len(cuts)}"
        )
    if len(cuts) > 1:
        spans = (f"{each[0]}-{each[-1]}" for each in segments_of(cuts, len(prepared.plan.blocks)))
        groups = len(prepared.schedule.groups(nodes))
        prepared.progress.say(f"segments: blocks {', '.join(spans)}, by {groups} group(s)")
