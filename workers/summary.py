"""A worker's part of the report: its time, its memory and the bytes that it moved."""

from collections import Counter
from typing import Any

import torch

from workers.comm.group import Group
from workers.context import WAYS, WorkerContext
from workers.errors import size
from workers.runtime.memory import peak_rss_bytes


def summary_of(context: WorkerContext, group: Group, threads: int) -> dict[str, Any]:
    context.tally_models()
    device = context.device
    budget = context.budget
    store = context.activations
    copier = context.copier
    cuda = device.type == "cuda"
    notices = []
    if context.peak_weight_bytes > budget.device:
        notices.append(
            f"{size(context.peak_weight_bytes)} of weights had to be on the device at once, which "
            f"is more than its budget of {size(budget.device)}"
        )
    waited = context.idle.seconds / context.busy_seconds if context.busy_seconds else 0.0
    return {
        "rank": group.rank,
        "device": torch.cuda.get_device_name(device) if cuda else "cpu",
        "threads": threads,
        "seconds": {phase: round(s, 3) for phase, s in context.timeline.seconds.items()},
        "spans": context.timeline.spans(),
        "device_budget_bytes": budget.device,
        "host_budget_bytes": budget.host,
        "peak_rss_bytes": peak_rss_bytes(),
        "peak_cuda_bytes": torch.cuda.max_memory_allocated(device) if cuda else None,
        "peak_onloaded_bytes": context.peak_weight_bytes,
        "peak_device_activation_bytes": store.peak_bytes["device"],
        "peak_activation_bytes": store.peak_bytes["host"],
        "spilled_bytes": store.tiers.moved["to_disk"],
        "recomputed_bytes": store.dropped_bytes,
        "sent_bytes": context.moved["sent"],
        "source_bytes": dict(
            sum((s.read_bytes for s in context.source_readers.values()), Counter())
        ),
        "traffic": [
            {"block": block, **{way: moved[way] for way in WAYS}}
            for block, moved in sorted(context.traffic.items())
        ],
        "device_waited_share": round(min(waited, 1.0), 4),
        "pinned_bytes": copier and copier.pinner.peak_pinned_bytes,
        "pinned_live_bytes": copier and copier.pinner.peak_live_bytes,
        "pageable_bytes": copier and copier.pinner.pageable_bytes,
        "stalled_seconds": copier and copier.streams.stalled_seconds(),
        "waited_for_weights_seconds": round(context.weights_waited_s, 3),
        "transport": "nccl" if group.channel.is_direct else "gloo",
        "prefetched": context.prefetch_hits,
        "notices": notices,
    }
