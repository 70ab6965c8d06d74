"""A worker's peak bytes on its device, in host memory and on disk."""

from dataclasses import dataclass

import torch

from orchestrator.forecast.hardware import Hardware
from orchestrator.forecast.load import BlockLoad, Load, one_expert
from workers.checkpoint.shards import SHARD_BYTES
from workers.compress.hessian import TERMS
from workers.device import Budget

MIB = 1 << 20
# Resident bytes of a worker that has imported the libraries, and how much of that is shared.
_PROCESS = {"cpu": 550 * MIB, "cuda": 2048 * MIB}
_SHARED, _DRIVER, _RAY, _PER_TENSOR = 215 * MIB, 500 * MIB, 165 * MIB, 4096
_CUDA_CONTEXT = 1024 * MIB
_SLACK = 1.25  # what an allocator holds, over what is in use
# glibc keeps freed blocks of under 32 MiB, while larger ones get pages of their own.
_KEPT_SHARE, _MOST_KEPT = {"pipeline": 0.6, "sequential": 0.4}, 300 * MIB
_TRIANGLE = 0.56  # of a Hessian is stored


@dataclass(frozen=True, kw_only=True)
class Memory:
    device: int  # on a CPU, this is a part of `host`
    host: int
    growth: int  # the part of `host` that a worker takes after it has started
    scratch: int
    least_weights: int  # that have to be on the device together
    least_device: int  # with one row and one expert at a time, and nothing prefetched
    largest_block: str


def worker_memory(load: Load, hardware: Hardware) -> Memory:
    budget, workers = hardware.budget, len(hardware.places)
    kind = "cpu" if hardware.is_cpu else "cuda"
    blocks = {(b.dense, b.stages, len(b.experts)): b for b in load.blocks[::-1]}.values()
    embedding = load.embedding * load.itemsize * bool(load.batches)
    weights = max(_weights(load, block, budget, kind, workers) for block in blocks)
    working = max(_working(load, b, budget, kind, workers, load.batch_tokens) for b in blocks)
    row = max((length for _, length in load.batches), default=0)
    least = {block: _least_weights(load, block) for block in blocks}
    least_device = max(
        least[b] + _working(load, b, Budget(0, 0), kind, workers, row) for b in blocks
    )
    activations = max(_activations(load, block, workers) for block in blocks)
    held = min(activations, budget.host_activations)
    results = min(SHARD_BYTES, max(block.output_bytes for block in blocks))
    # A tensor is read in the source's type before it is converted, and is copied for the export.
    passing = max(load.largest_copied, min(load.rest_bytes, SHARD_BYTES))
    process = _PROCESS[kind] + load.tensors * _PER_TENSOR
    device = weights + embedding + int(_SLACK * working)
    if hardware.is_cpu:
        heap = working + held + results
        kept = min(_KEPT_SHARE[load.schedule] * (heap - held / 2), _MOST_KEPT)
        # With no data, the export's copies come only after the blocks, and reuse much of the heap.
        peak = heap + passing - (0 if load.batches else min(heap, passing) / 2)
        host = process + weights + embedding + _SLACK * peak + kept
    else:  # weights pass through pinned slabs
        host = process + weights + embedding + _SLACK * (held + results + passing)
        device, least_device = device + _CUDA_CONTEXT, least_device + _CUDA_CONTEXT
    largest = max(least, key=least.__getitem__)
    return Memory(
        device=device,
        host=int(host),
        growth=int(host) - process,
        scratch=activations - held + results,
        least_weights=least[largest],
        least_device=least_device,
        largest_block=largest.name,
    )


def node_memory(load: Load, hardware: Hardware, memory: Memory, on_ray: bool) -> int:
    """All processes of the driver's node together, each shared page counted once."""
    if not on_ray:
        return memory.host
    driver = _DRIVER + load.tensors * _PER_TENSOR
    return driver + _RAY + hardware.per_node * (memory.host - _SHARED)


def _least_weights(load: Load, block: BlockLoad) -> int:
    return (block.dense + max(map(one_expert, block.experts), default=0)) * load.itemsize


def _share(load: Load, count: int, workers: int) -> int:
    return -(-count // workers) if load.schedule == "sequential" else count


def _weights(load: Load, block: BlockLoad, budget: Budget, kind: str, workers: int) -> int:
    """Onloaded and prefetched."""
    dense, room = block.dense * load.itemsize, budget.device_weights
    sizes = [
        (
            one_expert(spec) * load.itemsize,
            _share(load, spec.count, workers),
            budget.experts_at_once(spec, torch.device(kind)),
        )
        for spec in block.experts
    ]
    whole = dense + sum(each * count for each, count, _ in sizes)
    batch = sum(each * min(count, at_once) for each, count, at_once in sizes)
    follows = len(load.blocks) > (workers if load.schedule == "pipeline" else 1)
    if whole <= room:
        return whole + (dense + batch if follows and whole + dense <= room else 0)
    return dense * (2 if follows and 2 * dense <= room else 1) + 2 * batch


def _working(
    load: Load, block: BlockLoad, budget: Budget, kind: str, workers: int, tokens: int
) -> int:
    """The statistics, and the larger of a forward's and a solve's temporary tensors."""
    if not load.batches:
        matrices = [*block.stages, *(spec.shape(spec.up) for spec in block.experts)]
        return 4 * 3 * max((rows * columns for rows, columns in matrices), default=0)
    forward = tokens * load.itemsize * (3 * block.widest + 8 * load.hidden)
    squares = [4 * n * n for _, n in block.stages if load.gathers_hessians] or [0]
    if _share(load, len(load.batches), workers) > TERMS:
        squares = [2 * each for each in squares]
    if load.factors_hessians:
        solves = [_solve(m, n, load.streams) for m, n in block.stages]
    else:
        solves = [4 * 5 * m * n + 4 * n * n * load.gathers_hessians for m, n in block.stages]
    if load.schedule == "pipeline":
        kept = _TRIANGLE * sum(squares)
    else:  # the rounded weights lie beside the original ones
        drift = max((4 * n * min(m, n) for m, n in block.stages), default=0) * (load.streams - 1)
        kept = _TRIANGLE * max(squares) + drift + block.dense * load.itemsize
    for spec in block.experts:
        count = min(
            _share(load, spec.count, workers), budget.experts_at_once(spec, torch.device(kind))
        )
        shapes = [spec.shape(leaf) for leaf in spec.leaves]
        sums = 4 * sum(n * n for _, n in shapes) * (_TRIANGLE + load.streams - 1)
        solves.append(count * int(sums + max(_solve(m, n, load.streams, 3) for m, n in shapes)))
        downs = 4 * spec.count * spec.width**2
        kept += _TRIANGLE * downs * (load.schedule == "pipeline" and downs <= budget.device // 12)
    return int(kept + max([forward, *solves]))


def _solve(rows: int, columns: int, streams: int, squares: int = 6) -> int:
    square, matrix = 4 * columns * columns, 4 * rows * columns
    return max(squares * square + streams * matrix, 2 * square + (5 + streams) * matrix)


def _activations(load: Load, block: BlockLoad, workers: int) -> int:
    """What one worker keeps between passes, in host memory or on disk."""
    token = load.hidden * load.itemsize
    if load.schedule == "pipeline":
        return load.tokens * token * (2 if block.experts else 1)
    inner = max((columns for _, columns in block.stages), default=0) * load.itemsize
    each = token * (3 * load.streams - 1) + inner + 8 * load.hidden * (load.streams - 1)
    if block.experts:  # every token goes, with its partners, to each worker that has its experts
        each += token * 3 * load.streams * min(load.top_k, workers)
    return _share(load, len(load.batches), workers) * load.batch_tokens * each
