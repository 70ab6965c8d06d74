"""A job's needs on some hardware, and the refusal of what cannot fit."""

from collections import Counter
from typing import Any

from orchestrator.forecast.costs import CostModel
from orchestrator.forecast.memory import node_memory, worker_memory
from orchestrator.forecast.sweep import guidance_bytes
from workers.errors import size


class Requirements:
    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        self._workload = costs.workload
        self._hardware = costs.hardware
        self._memory = worker_memory(costs)

    def figures(self, on_ray: bool) -> dict[str, Any]:
        costs = self._costs
        memory = self._memory
        return {
            "blocks_per_worker": list(map(costs.owners.count, range(costs.workers))),
            "device_bytes": memory.device,
            "device_budget_bytes": self._hardware.budget.device,
            "host_bytes": memory.host,
            "host_budget_bytes": self._hardware.budget.host,
            "node_bytes": node_memory(costs, memory) if on_ray else memory.host,
            "scratch_bytes": memory.scratch,
            "fetched_bytes": costs.fetched_bytes() if self._hardware.nodes > 1 else 0,
            "device_activation_bytes": memory.activations.device,
            "host_activation_bytes": memory.activations.host,
            "disk_activation_bytes": memory.activations.disk,
            "guidance_bytes": sum(guidance_bytes(self._workload, b) for b in self._workload.blocks),
            "snapshot_bytes": self._workload.hidden_state_bytes * self._workload.variants,
        }

    def problems(self) -> list[str]:
        """Why the job cannot run here, each with what to change."""
        memory = self._memory
        places = self._hardware.places
        budget = self._hardware.budget
        neighbours = Counter(place.node for place in places)
        found = []
        halved = "--dtype bfloat16, " if self._workload.itemsize > 2 else ""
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
        need = self._memory.least_device
        budget = self._hardware.budget.device
        if need <= budget:
            return self._costs.cautions()
        return [
            *self._costs.cautions(),
            f"with its statistics, a block needs about {size(need)} on the device, which is more "
            f"than the budget of {size(budget)}",
        ]
