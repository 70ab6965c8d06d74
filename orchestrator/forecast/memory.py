"""A worker's peak bytes on its device, in host memory and on disk."""

from dataclasses import dataclass

import torch

from orchestrator.forecast.activations import Tiered, activations_of
from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.workload import BlockWorkload, Workload, one_expert
from workers.compress.hessian import TERMS
from workers.compress.products import TOKENS_AT_ONCE
from workers.model.experts import ExpertsSpec
from workers.passes.sequential.role import PREFETCH_DEPTH
from workers.runtime.budget import Budget
from workers.storage.shards import SHARD_BYTES

MIB = 1 << 20
# Resident bytes of a worker that has imported the libraries, and how much of that is shared.
_PROCESS = {"cpu": 550 * MIB, "cuda": 2048 * MIB}
_SHARED, _DRIVER, _RAY, _PER_TENSOR = 215 * MIB, 500 * MIB, 165 * MIB, 4096
_CUDA_CONTEXT = 1024 * MIB
_SLACK = 1.25  # what an allocator holds, over what is in use
# glibc keeps freed blocks of under 32 MiB, while larger ones get pages of their own.
_KEPT_SHARE, _MOST_KEPT = {"pipeline": 0.6, "sequential": 0.4}, 300 * MIB
_TRIANGLE = 0.56  # of a Hessian is stored
_PAIR_BYTES = 48  # of the routing, for a token and one of its experts, while it is sorted


@dataclass(frozen=True, kw_only=True)
class Memory:
    device: int  # on a CPU, this is a part of `host`
    host: int
    growth: int  # the part of `host` that a worker takes after it has started
    scratch: int
    activations: Tiered  # these are parts of the figures above
    device_room: int  # what the weights and the solver leave for activations
    least_weights: int  # that have to be on the device together
    least_device: int  # with one row and one expert at a time, and nothing prefetched
    largest_block: str


def worker_memory(workload: Workload, hardware: Hardware, forward: int = 0) -> Memory:
    """`forward` is what a pass over one micro-batch takes, where that has been measured."""
    budget, workers = hardware.budget, len(hardware.places)
    kind = "cpu" if hardware.is_cpu else "cuda"
    blocks = {(b.dense, b.stages, len(b.experts)): b for b in workload.blocks[::-1]}.values()
    embedding = workload.embedding * workload.itemsize * bool(workload.batches)
    weights = max(_weights(workload, block, budget, kind, workers) for block in blocks)
    working = max(
        _working(workload, block, budget, kind, workers, workload.batch_tokens, forward)
        for block in blocks
    )
    row = max((length for _, length in workload.batches), default=0)
    least = {block: _least_weights(workload, block) for block in blocks}
    least_device = max(
        least[b] + _working(workload, b, Budget(0, 0), kind, workers, row) for b in blocks
    )
    device = weights + embedding + int(_SLACK * working)
    room = 0 if hardware.is_cpu else max(budget.device - device, 0)
    activations = activations_of(workload, blocks, budget, workers, room)
    device += activations.device
    held = activations.host
    # One shard is saved while the next one fills.
    results = 2 * min(SHARD_BYTES, max(block.output_bytes for block in blocks))
    # A tensor is read in the source's type before it is converted, and is copied for the export.
    passing = max(workload.largest_copied, min(workload.rest_bytes, SHARD_BYTES))
    process = _PROCESS[kind] + workload.tensors * _PER_TENSOR
    if hardware.is_cpu:
        heap = working + held + results
        kept = min(_KEPT_SHARE[workload.schedule] * (heap - held / 2), _MOST_KEPT)
        # With no data, the export's copies come only after the blocks, and reuse much of the heap.
        peak = heap + passing - (0 if workload.batches else min(heap, passing) / 2)
        host = process + weights + embedding + _SLACK * peak + kept
    else:  # weights pass through pinned slabs
        staging = min(weights, 2 * max(_largest_load(workload, b, budget) for b in blocks))
        host = process + staging + embedding + _SLACK * (held + results + passing)
        device, least_device = device + _CUDA_CONTEXT, least_device + _CUDA_CONTEXT
    largest = max(least, key=least.__getitem__)
    return Memory(
        device=device,
        host=int(host),
        growth=int(host) - process,
        scratch=activations.disk + results,
        activations=activations,
        device_room=room,
        least_weights=least[largest],
        least_device=least_device,
        largest_block=largest.name,
    )


def node_memory(workload: Workload, hardware: Hardware, memory: Memory, on_ray: bool) -> int:
    """All processes of the driver's node together, each shared page counted once."""
    if not on_ray:
        return memory.host
    driver = _DRIVER + workload.tensors * _PER_TENSOR
    return driver + _RAY + hardware.per_node * (memory.host - _SHARED)


def _least_weights(workload: Workload, block: BlockWorkload) -> int:
    return (block.dense + max(map(one_expert, block.experts), default=0)) * workload.itemsize


def _largest_load(workload: Workload, block: BlockWorkload, budget: Budget) -> int:
    device = torch.device("cuda")
    batches = (one_expert(spec) * spec.batch_size(budget, device) for spec in block.experts)
    return max([block.dense, *batches]) * workload.itemsize


def _weights(
    workload: Workload, block: BlockWorkload, budget: Budget, kind: str, workers: int
) -> int:
    """Onloaded and prefetched."""
    dense = block.dense * workload.itemsize
    follows = len(workload.blocks) > (workers if workload.schedule == "pipeline" else 1)
    blocks = 2 if follows else 1
    experts = 0
    for spec in block.experts:
        count = blocks * workload.share(spec.count, workers)
        if workload.schedule == "sequential":
            at_once = spec.batch_size(budget, torch.device(kind))
            count = min(count, (1 + PREFETCH_DEPTH) * at_once)
        experts += count * one_expert(spec) * workload.itemsize
    if not experts and blocks * dense > budget.device_weights:
        return dense
    return max(
        min(blocks * dense + experts, budget.device_weights), _least_weights(workload, block)
    )


def _working(
    workload: Workload,
    block: BlockWorkload,
    budget: Budget,
    kind: str,
    workers: int,
    tokens: int,
    measured: int = 0,
) -> int:
    """The statistics, and the larger of a forward's and a solve's temporary tensors."""
    if not workload.batches:
        matrices = [*block.stages, *(spec.shape(spec.up) for spec in block.experts)]
        return 4 * 3 * max((rows * columns for rows, columns in matrices), default=0)
    forward = tokens * workload.itemsize * (3 * block.widest + 8 * workload.hidden)
    forward += (
        tokens * 4 * 5 * workload.hidden * (workload.variants - 1)
    )  # the float32 residual streams
    squares = [4 * n * n for _, n in block.stages if workload.gathers_hessians] or [0]
    if workload.share(len(workload.batches), workers) > TERMS:
        squares = [2 * each for each in squares]
    if workload.factors_hessians:
        solves = [_solve(m, n, workload.variants) for m, n in block.stages]
    else:
        solves = [4 * 5 * m * n + 4 * n * n * workload.gathers_hessians for m, n in block.stages]
    if workload.schedule == "pipeline":
        kept = _TRIANGLE * sum(squares)
    else:  # the rounded weights lie beside the original ones
        drift = max((4 * n * min(m, n) for m, n in block.stages), default=0) * (
            workload.variants - 1
        )
        kept = _TRIANGLE * max(squares) + drift + block.dense * workload.itemsize
    for spec in block.experts:
        at_once = spec.batch_size(budget, torch.device(kind))
        count = min(workload.share(spec.count, workers), at_once)
        shapes = [spec.shape(leaf) for leaf in spec.leaves]
        sums = 4 * max(n * n for _, n in shapes) * (_TRIANGLE + workload.variants - 1)
        solving = count * max(_solve(m, n, workload.variants, 3) for m, n in shapes)
        solves.append(int(count * sums) + max(solving, _gathered(workload, spec)))
        kept += min(budget.expert_tokens, _kept_tokens(workload, spec, count))
        kept += (
            _PAIR_BYTES
            * workload.variants
            * workload.share(workload.tokens * workload.top_k, workers)
        )
    return int(kept + max([forward, measured, *solves]))


def _gathered(workload: Workload, spec: ExpertsSpec) -> int:
    """One product's worth of an expert's tokens, with what is computed of them."""
    tokens = min(TOKENS_AT_ONCE, workload.tokens * workload.top_k // spec.count)
    return tokens * 4 * workload.variants * (3 * spec.hidden + 2 * spec.up_rows)


def _kept_tokens(workload: Workload, spec: ExpertsSpec, count: int) -> int:
    """What would be kept of the tokens of `count` experts at a time, if there were room."""
    pairs = workload.tokens * workload.top_k
    if workload.schedule == "pipeline":
        return pairs * spec.width * workload.itemsize
    return pairs * count // spec.count * workload.variants * spec.hidden * workload.itemsize


def _solve(rows: int, columns: int, variants: int, squares: int = 6) -> int:
    square, matrix = 4 * columns * columns, 4 * rows * columns
    return max(squares * square + variants * matrix, 2 * square + (5 + variants) * matrix)
