"""A worker's peak bytes on its device, in host memory and on disk, and refusing what cannot fit."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.forecast.costs import (
    TRIANGLE,
    CostModel,
    SweepCosts,
    Tiering,
    graph_bytes,
    guidance_bytes,
)
from orchestrator.forecast.workload import BlockWorkload, Workload
from workers.compress.hessian import TERMS
from workers.compress.products import TOKENS_AT_ONCE
from workers.compress.solver import WEIGHTS_AT_ONCE
from workers.errors import size
from workers.formats.shards import SHARD_BYTES
from workers.runtime.device import Budget

MIB = 1 << 20
# Resident bytes once the libraries are imported.
_WORKER = {"cpu": 550 * MIB, "cuda": 2048 * MIB}
_SHARED = 215 * MIB  # of those, what the processes of a node have in common
_DRIVER = 500 * MIB
_RAY = 165 * MIB
_PER_TENSOR = 4096  # of the checkpoint, for its header and its place in the model
_CUDA_CONTEXT = 1024 * MIB
_SLACK = 1.25  # what an allocator holds, over what is in use
_MOST_KEPT_HEAP = 300 * MIB
_GRAPH_OVER_FORWARD = 2
# For each weight: its latent value, gradient, Adam's two averages, and two rounded copies.
_TUNING_BYTES = 26
_SOLVER_SQUARES = 2.125  # the Hessian and its factor, and strips of them
_SOLVER_COPIES = 7
_DECODED_BYTES = 8  # for each weight of a stage, as a worker decodes the whole solution
_PAIR_BYTES = 48  # of the routing, for a token and one of its experts, while it is sorted


class Tiered(NamedTuple):
    """The bytes of activations in each tier."""

    device: int
    host: int
    disk: int

    @staticmethod
    def of(nbytes: int, room: int, budget: Budget) -> "Tiered":
        """Fill the device's `room`, then the host's budget, and put the rest on disk."""
        device = min(nbytes, room)
        host = min(nbytes - device, budget.host_activations)
        return Tiered(device, host, nbytes - device - host)


@dataclass(frozen=True, kw_only=True)
class Memory:
    """One worker's peak bytes."""

    device: int  # on a CPU, this is a part of `host`
    host: int
    growth: int  # the part of `host` that a worker takes after it has started
    scratch: int
    activations: Tiered  # these are parts of the figures above
    tiering: Tiering
    device_room: int  # what the weights and the solver leave for activations
    device_spare: int  # the same, also on a CPU, where activations do not use it
    least_weights: int  # that have to be on the device together
    least_device: int  # with one row and one expert at a time, and nothing prefetched
    largest_block: str


def worker_memory(costs: CostModel, forward: int = 0) -> Memory:
    """Work out one worker's peak bytes on its device, in host memory and in scratch.

    `forward` is the bytes that a forward of one micro-batch takes, where that has been measured.
    """
    workload = costs.workload
    budget = costs.hardware.budget
    blocks = {(b.dense, b.stages, len(b.experts)): b for b in workload.blocks[::-1]}.values()
    embedding = workload.embedding * workload.itemsize if workload.batches else 0
    weights = max(_weight_bytes(costs, block) for block in blocks)
    working = max(_working_bytes(costs, b, budget, workload.batch_tokens, forward) for b in blocks)
    least = {block: _least_weights(workload, block) for block in blocks}
    least_device = max(
        least[b] + _working_bytes(costs, b, Budget(0, 0), workload.length) for b in blocks
    )
    sweep = SweepCosts(costs, workload.sweep_tokens) if workload.sweep_tokens else None
    if sweep is not None:
        weights = max(weights, sweep.weight_bytes())
        working = max(working, sweep.working_bytes(), _GRAPH_OVER_FORWARD * forward)
    device = weights + embedding + int(_SLACK * working)
    spare = max(budget.device - device, 0)
    room = 0 if costs.hardware.is_cpu else spare
    activations, tiering = _activations(costs, blocks, room)
    if sweep is not None:
        swept = Tiered.of(sweep.activation_bytes(), room, budget)
        activations = Tiered(*map(max, activations, swept))
    device += activations.device
    # One shard is saved while the next one fills.
    results = 2 * min(SHARD_BYTES, max(block.output_bytes for block in blocks))
    # A tensor is read in the source's type before it is converted, and is copied for the export.
    passing = max(workload.largest_copied, min(workload.rest_bytes, SHARD_BYTES))
    process = _WORKER[costs.device.type] + workload.tensors * _PER_TENSOR
    if costs.hardware.is_cpu:
        heap = working + activations.host + results
        kept = min(costs.kept_heap_share * (heap - activations.host / 2), _MOST_KEPT_HEAP)
        # With no data, the export's copies come only after the blocks, and reuse much of the heap.
        peak = heap + passing - (0 if workload.batches else min(heap, passing) / 2)
        host = process + weights + embedding + _SLACK * peak + kept
    else:  # weights pass through pinned slabs
        staging = min(weights, 2 * max(_largest_load(costs, block) for block in blocks))
        host = process + staging + embedding + _SLACK * (activations.host + results + passing)
        device += _CUDA_CONTEXT
        least_device += _CUDA_CONTEXT
    largest = max(least, key=least.__getitem__)
    return Memory(
        device=device,
        host=int(host),
        growth=int(host) - process,
        scratch=activations.disk + results,
        activations=activations,
        tiering=tiering,
        device_room=room,
        device_spare=spare,
        least_weights=least[largest],
        least_device=least_device,
        largest_block=largest.name,
    )


class Requirements:
    """A job's needs on some hardware: the figures that `plan` shows, and what does not fit."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._memory = worker_memory(costs)

    def figures(self, on_ray: bool) -> dict[str, Any]:
        """Return the plan's entries on memory and disk. `on_ray` says whether Ray will run."""
        costs, memory = self._costs, self._memory
        workload, hardware = costs.workload, costs.hardware
        # All processes of the driver's node on Ray, with each shared page counted once.
        node = _DRIVER + workload.tensors * _PER_TENSOR + _RAY
        node += hardware.per_node * (memory.host - _SHARED)
        return {
            "blocks_per_worker": list(map(costs.owners.count, range(costs.workers))),
            "device_bytes": memory.device,
            "device_budget_bytes": hardware.budget.device,
            "host_bytes": memory.host,
            "host_budget_bytes": hardware.budget.host,
            "node_bytes": node if on_ray else memory.host,
            "scratch_bytes": memory.scratch,
            "fetched_bytes": costs.fetched_bytes() if hardware.nodes > 1 else 0,
            "device_activation_bytes": memory.activations.device,
            "host_activation_bytes": memory.activations.host,
            "disk_activation_bytes": memory.activations.disk,
            "guidance_bytes": sum(guidance_bytes(workload, b) for b in workload.blocks),
            "snapshot_bytes": workload.hidden_state_bytes * workload.variants,
        }

    def problems(self) -> list[str]:
        """Say why the job cannot run on this hardware, each time with what to change."""
        memory = self._memory
        places = self._costs.hardware.places
        budget = self._costs.hardware.budget
        neighbours = Counter(place.node for place in places)
        found = []
        halved = "--dtype bfloat16, " if self._costs.workload.itemsize > 2 else ""
        if memory.least_weights > budget.device:
            found.append(
                f"{memory.largest_block} needs {size(memory.least_weights)} of weights on the "
                f"device at once, and a worker's device memory is {size(budget.device)}; use "
                f"{halved}a larger --device-memory or a larger device"
            )
        for place in {place.node: place for place in places}.values():
            where = f" on {place.node}" if place.node else ""
            count = neighbours[place.node]
            if place.device_free is not None and memory.least_device > place.device_free:
                found.append(
                    f"calibrating {memory.largest_block} needs {size(memory.least_device)} on the "
                    f"device, and the GPU{where} has {size(place.device_free)} free; use a shorter "
                    "--seq-len, --schedule pipeline, --method rtn or a larger GPU"
                )
            if place.host_free is not None and count * memory.growth > place.host_free:
                found.append(
                    f"{count} workers{where} need {size(count * memory.growth)} more host memory, "
                    f"and {size(place.host_free)} is free; use {halved}fewer --workers, or a "
                    "smaller --host-memory so that more activations spill"
                )
            if place.scratch_free is not None and count * memory.scratch > place.scratch_free:
                found.append(
                    f"{count} workers{where} need {size(count * memory.scratch)} of scratch disk, "
                    f"and {size(place.scratch_free)} is free; use another --scratch-dir, a larger "
                    "--host-memory or fewer --samples"
                )
        return found

    def cautions(self) -> list[str]:
        """Return warnings of what does not stop the job."""
        need = self._memory.least_device
        budget = self._costs.hardware.budget.device
        found = self._costs.cautions()
        if need > budget:
            found.append(
                f"with its statistics, a block needs about {size(need)} on the device, which is "
                f"more than the budget of {size(budget)}"
            )
        return found


def _activations(
    costs: CostModel, blocks: Collection[BlockWorkload], room: int
) -> tuple[Tiered, Tiering]:
    """Place the activations in tiers. Those that can be computed again never go to disk."""
    workload = costs.workload
    tokens = min(workload.tokens, costs.share(len(workload.batches)) * workload.batch_tokens)
    per_element = tokens * workload.itemsize
    targets = int(workload.tune_steps > 0)
    needed = {
        b: int(per_element * (costs.hidden_states(b) + targets) * workload.hidden) for b in blocks
    }
    wanted = max(needed[b] + per_element * costs.recomputable_elements(b) for b in blocks)
    device, host, _ = Tiered.of(wanted, room, costs.hardware.budget)
    kept = max(*needed.values(), 1)
    disk = max(max(needed.values()) - device - host, 0)
    products = max(device + host - max(kept, device), 0) / max(wanted - kept, 1)
    return Tiered(device, host, disk), Tiering(max(1 - device / kept, 0), disk / kept, products)


def _least_weights(workload: Workload, block: BlockWorkload) -> int:
    """Return the bytes of a block with one of its experts."""
    expert = max((spec.expert_parameters for spec in block.experts), default=0)
    return (block.dense + expert) * workload.itemsize


def _largest_load(costs: CostModel, block: BlockWorkload) -> int:
    """Return the bytes of a block without its experts, or of a batch of them if that is more."""
    budget = costs.hardware.budget
    batches = (s.expert_parameters * s.batch_size(budget, costs.device) for s in block.experts)
    return max([block.dense, *batches]) * costs.workload.itemsize


def _weight_bytes(costs: CostModel, block: BlockWorkload) -> int:
    """Return the bytes of the weights that are onloaded or prefetched."""
    itemsize = costs.workload.itemsize
    most = costs.hardware.budget.device_weights
    dense = costs.blocks_onloaded() * block.dense * itemsize
    experts = sum(costs.experts_onloaded(s) * s.expert_parameters for s in block.experts) * itemsize
    if not experts and dense > most:
        return block.dense * itemsize
    return max(min(dense + experts, most), _least_weights(costs.workload, block))


def _working_bytes(
    costs: CostModel, block: BlockWorkload, budget: Budget, tokens: int, measured: int = 0
) -> int:
    """Return the bytes of the statistics, and of a forward's or a solve's temporary tensors."""
    workload = costs.workload
    variants = workload.variants
    if not workload.batches:
        matrices = [*block.stages, *(spec.shape(spec.up) for spec in block.experts)]
        return 4 * 3 * max((rows * columns for rows, columns in matrices), default=0)
    forward = tokens * workload.itemsize * (3 * block.widest + 8 * workload.hidden)
    forward += tokens * 4 * 5 * workload.hidden * (variants - 1)  # float32 residual streams
    hessians = [4 * n * n if workload.gathers_hessians else 0 for _, n in block.stages]
    if workload.factors_hessians:
        solves = [_solver_bytes(costs.share(m), n, variants) for m, n in block.stages]
        solves += [_DECODED_BYTES * m * n for m, n in block.stages]
    else:
        solves = [4 * 5 * m * n + h for (m, n), h in zip(block.stages, hessians, strict=True)]
    if costs.share(len(workload.batches)) > TERMS:  # the sums are then kept in two levels
        hessians = [2 * each for each in hessians]
    kept = costs.statistics_bytes(block, hessians)
    if workload.tune_steps:
        solves.append(_TUNING_BYTES * block.dense + graph_bytes(workload, block, tokens))
    for spec in block.experts:
        count = min(costs.share(spec.count), spec.batch_size(budget, costs.device))
        shapes = [spec.shape(leaf) for leaf in spec.leaves]
        sums = 4 * max(n * n for _, n in shapes) * (TRIANGLE + variants - 1)
        solving = count * max(_solver_bytes(m, n, variants) for m, n in shapes)
        # One product's worth of an expert's tokens is gathered, with what is computed of them.
        at_once = min(TOKENS_AT_ONCE, workload.tokens * workload.top_k // spec.count)
        gathered = at_once * 4 * variants * (3 * spec.hidden + 2 * spec.up_rows)
        solves.append(int(count * sums) + max(solving, gathered))
        kept += min(budget.expert_tokens, costs.expert_token_bytes(spec, count))
        kept += _PAIR_BYTES * variants * costs.share(workload.tokens * workload.top_k)
    return int(kept + max([forward, measured, *solves]))


def _solver_bytes(rows: int, columns: int, variants: int) -> int:
    """Return the bytes of the Hessian, its factor, the drift's gradient and the rows in work."""
    weights = rows * columns
    in_work = _SOLVER_COPIES * min(weights, WEIGHTS_AT_ONCE)
    return int(4 * (_SOLVER_SQUARES * columns * columns + (variants - 1) * weights + in_work))
