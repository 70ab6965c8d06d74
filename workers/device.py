"""A worker's device: its fastest safe compute type, and how its memory is shared out."""

from dataclasses import dataclass

import torch

from workers.memory import free_host_bytes
from workers.model.experts import ExpertsSpec

# Beyond this much working memory, a larger batch of experts is solved no faster.
_EXPERT_BATCH_BYTES = {"cpu": 256 << 20, "cuda": 8 << 30}


def local_device() -> torch.device:
    """Ray shows each actor only its own GPU."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def fastest_dtype(device: torch.device, source: torch.dtype) -> torch.dtype:
    if device.type == "cuda":
        if source == torch.float16:  # it was trained or tested in this range
            return source
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    # Without matrix units for it, bfloat16 is several times slower than float32 on a CPU.
    return torch.float32


def solver_bytes(rows: int, columns: int) -> int:
    """What solving one matrix needs beside the matrix: its copies, and the Hessian's."""
    return 4 * (4 * rows * columns + 6 * columns * columns)


def expert_bytes(spec: ExpertsSpec) -> int:
    return sum(solver_bytes(*spec.shape(leaf)) for leaf in spec.leaves)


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
        share = free_host_bytes() // neighbours
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else share // 2
        host = share * 6 // 10 if device.type == "cuda" else share * 4 // 10
        return Budget(
            free * 9 // 10 if on_device is None else on_device, host if on_host is None else on_host
        )

    @property
    def device_weights(self) -> int:
        """For onloaded and prefetched weights; the rest is for activations and the solver."""
        return self.device // 2

    @property
    def host_weights(self) -> int:
        return self.host // 4

    @property
    def host_activations(self) -> int:
        return self.host // 2

    def experts_at_once(self, spec: ExpertsSpec, device: torch.device) -> int:
        room = min(self.device // 3, _EXPERT_BATCH_BYTES[device.type])
        return max(1, min(room // expert_bytes(spec), spec.count))
