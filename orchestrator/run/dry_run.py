"""`plan`: the checks that `quantize` makes, and the figures behind them, with no run."""

from pathlib import Path
from typing import Any

import torch

from orchestrator.base.progress import duration
from orchestrator.base.settings import PlanRequest
from orchestrator.data.batches import default_batch_tokens, micro_batches
from orchestrator.data.rows import Selection
from orchestrator.forecast.discovery import asked_about, free_disk, implied_gpu
from orchestrator.forecast.requirements import Requirements
from orchestrator.forecast.workload import shapes_of
from orchestrator.planning.building import make_plan
from orchestrator.planning.hub import find
from orchestrator.planning.model_info import ModelInfo
from orchestrator.planning.serving import serving_sizes
from orchestrator.recipe import Recipe
from orchestrator.recipe.history import with_history
from orchestrator.schedules.registry import schedule_for
from workers.errors import size


def dry_run(
    model: str | Path, job: PlanRequest, recipe: Recipe, rows: Selection | None
) -> dict[str, Any]:
    notices = []
    if (gpu := implied_gpu(job)) is not None:
        job = job.model_copy(update={"gpu": gpu})
        notices.append(f"that is more than this machine has, so the plan is for --gpu {gpu}")
    hardware, problems = asked_about(job)
    source = find(model, job.revision)
    notices += source.notices
    model_info = ModelInfo(source.folder, job.trust_remote_code, source.repo).check()
    recipe = with_history(recipe, source.folder)
    plan = make_plan(model_info, recipe, job.compress, job.serve_tp)
    samples = model_info.encode(rows, job.seq_len) if rows and recipe.needs_data else None
    length = model_info.longest(job.seq_len)
    row_shapes = [(1, length)] * job.samples if recipe.needs_data else []
    if samples is not None:
        row_shapes = shapes_of(micro_batches(samples, 1, pad=False))
        notices += samples.notices
    nodes = [place.node for place in hardware.places]
    schedule = schedule_for(job, plan).segmented(plan, row_shapes, len(set(nodes)), job.segments)
    total = sum(length for _, length in row_shapes)
    usual = default_batch_tokens(hardware.device)
    tokens = job.batch_tokens or schedule.batch_tokens(usual, total, nodes)
    if samples is not None:
        batches = shapes_of(micro_batches(samples, tokens, plan.pads))
    else:
        each = max(1, tokens // length)
        batches = [(min(each, job.samples - at), length) for at in range(0, len(row_shapes), each)]
    half = torch.float16 if model_info.checkpoint.dtype == torch.float16 else torch.bfloat16
    dtype = getattr(torch, job.dtype) if job.dtype else torch.float32 if hardware.is_cpu else half
    costs = schedule.costs(plan, dtype, batches, hardware)
    requirements = Requirements(costs)
    problems += requirements.problems()
    if job.out is not None and (free := free_disk(job.out)) < plan.output_bytes:
        problems.append(
            f"the export needs {size(plan.output_bytes)}, and its disk has {size(free)} free"
        )
    return {
        "model": str(model),
        "blocks": len(plan.blocks),
        "matrices": len(plan.matrices),
        "schedule": schedule.name,
        "dtype": str(dtype).removeprefix("torch."),
        "tokens": costs.workload.tokens,
        "batch_tokens": tokens,
        "device": hardware.device,
        "workers": len(hardware.places),
        "nodes": len(set(nodes)),
        "cuts": list(schedule.cuts),
        "source_bytes": plan.source_bytes,
        "output_bytes": plan.output_bytes,
        "serve_tp": serving_sizes(plan),
        **requirements.figures(on_ray=costs.workers > 1 or job.address is not None),
        "notices": notices + plan.notices + ([] if problems else requirements.cautions()),
        "problems": problems,
    }


def describe(plan: dict[str, Any]) -> str:
    shown = {name: size(value) for name, value in plan.items() if name.endswith("_bytes")}
    owned = " to ".join(map(str, sorted(set(plan["blocks_per_worker"]))))
    rows = {
        "model": "{model}: {matrices} matrices in {blocks} blocks",
        "workers": "{workers} x {device} on {nodes} node(s), each owning {owned} blocks",
        "calibration": "{tokens:,} tokens in {dtype}, {batch_tokens:,} at a time, by {schedule}",
        "segments": "{segments}, starting at block {starts}",
        "device memory": "{device_bytes} per worker, with a budget of {device_budget_bytes}",
        "host memory": "{host_bytes} per worker; {node_bytes} in all on the driver's node",
        "activations": "of those, {device_activation_bytes} on the device and "
        "{host_activation_bytes} on the host; {disk_activation_bytes} spill to disk",
        "disk": "{scratch_bytes} of scratch per worker; {snapshot_bytes} per snapshot",
        "network": "{network_bytes} between workers; with no shared disk, source and output too",
        "output": "{output_bytes}, from {source_bytes}",
        "serves at": "tensor-parallel size {sizes}",
        "time": "about {time} (estimated); workers past {useful_workers} would not help",
    }
    words = {"owned": owned, "time": duration(plan["seconds"])}
    words |= {"segments": str(len(plan["cuts"])), "starts": ", ".join(map(str, plan["cuts"]))}
    words["sizes"] = ", ".join(map(str, plan["serve_tp"]))
    lines = [f"{name:<15}{text.format(**plan | shown | words)}" for name, text in rows.items()]
    return "\n".join(lines + [f"warning: {notice}" for notice in plan["notices"]])
