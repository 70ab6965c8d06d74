"""How a worker's memory is shared out among weights, activations and the solver."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from workers.cuda.memory import free_bytes
from workers.runtime.memory import free_host_bytes

# Beyond this much working memory, a larger batch of experts is solved no faster.
_EXPERT_BATCH_BYTES = {"cpu": 256 << 20, "cuda": 16 << 30}
_MOST_EXPERT_TOKENS = 8 << 30
_LARGEST_PAGE = 512 << 20
_CPU_LOGITS = 1 << 24  # more would only miss the caches
_LOGIT_BYTES = 32  # to compare two models: each one's logit, a copy, and log-probabilities


@dataclass(frozen=True)
class Budget:
    """One worker's bytes. On a CPU the device budget is also host memory."""

    device: int
    host: int

    @staticmethod
    def of(
        device: torch.device, neighbours: int, on_device: int | None, on_host: int | None
    ) -> "Budget":
        """The budgets given, or shares of what is free for each of `neighbours` on this node."""
        free = free_bytes(device) if device.type == "cuda" else None
        return Budget.within(free, free_host_bytes() // neighbours, on_device, on_host)

    @staticmethod
    def within(gpu: int | None, share: int, on_device: int | None, on_host: int | None) -> "Budget":
        """The same, from a GPU's free bytes and the worker's share of its node's."""
        free = share // 2 if gpu is None else gpu
        host = share * (4 if gpu is None else 6) // 10
        return Budget(
            free * 9 // 10 if on_device is None else on_device, host if on_host is None else on_host
        )

    @property
    def device_weights(self) -> int:
        """For onloaded and prefetched weights; the rest is for activations and the solver."""
        return self.device // 2

    @property
    def device_activations(self) -> int:
        """For activations that stay on the device, in work that no forecast has sized."""
        return self.device // 8

    @property
    def host_weights(self) -> int:
        return self.host // 4

    @property
    def host_activations(self) -> int:
        return self.host * 2 // 3

    @property
    def expert_tokens(self) -> int:
        """For the tokens of the experts that are being solved, and what was computed of them."""
        return min(self.device // 4, _MOST_EXPERT_TOKENS)

    @property
    def page(self) -> int:
        """The size of a `RowTable`'s page, which is assembled on the device."""
        return min(self.device // 128, _LARGEST_PAGE)

    def logits_at_once(self, device: torch.device) -> int:
        """How many logits of each model an evaluation compares at a time."""
        return _CPU_LOGITS if device.type == "cpu" else self.device // 4 // _LOGIT_BYTES

    def experts_at_once(self, shapes: Iterable[tuple[int, int]], device: torch.device) -> int:
        """How many experts with matrices of these shapes are solved in one batch."""
        room = min(self.device // 3, _EXPERT_BATCH_BYTES[device.type])
        # The solver keeps four float32 copies of a matrix, and six of its Hessian.
        each = sum(4 * (4 * rows * columns + 6 * columns * columns) for rows, columns in shapes)
        return max(1, room // each)
