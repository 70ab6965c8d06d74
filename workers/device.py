"""A worker's device: its fastest safe compute type, and how its memory is shared out."""

import shutil
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from workers.memory import free_host_bytes
from workers.model.experts import ExpertsSpec

# Beyond this much working memory, a larger batch of experts is solved no faster.
_EXPERT_BATCH_BYTES = {"cpu": 256 << 20, "cuda": 8 << 30}
_MOST_EXPERT_TOKENS = 8 << 30
_LARGEST_PAGE = 512 << 20


def fastest_dtype(device: torch.device, source: torch.dtype) -> torch.dtype:
    if device.type == "cuda":
        if source == torch.float16:  # it was trained or tested in this range
            return source
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    # Without matrix units for it, bfloat16 is several times slower than float32 on a CPU.
    return torch.float32


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "transformers", "compressed-tensors")}


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What a worker's node has free."""

    device: str
    threads: int
    device_bytes: int | None  # None on a CPU
    host_bytes: int
    scratch: Path
    scratch_bytes: int
    versions: dict[str, str]

    @staticmethod
    def of(device: torch.device, scratch: Path) -> "Facts":
        cuda = device.type == "cuda"
        return Facts(
            device=torch.cuda.get_device_name(device) if cuda else "cpu",
            threads=torch.get_num_threads(),
            device_bytes=torch.cuda.mem_get_info(device)[0] if cuda else None,
            host_bytes=free_host_bytes(),
            scratch=scratch,
            scratch_bytes=shutil.disk_usage(scratch).free,
            versions=library_versions(),
        )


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
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None
        return Budget.within(free, free_host_bytes() // neighbours, on_device, on_host)

    @staticmethod
    def within(gpu: int | None, share: int, on_device: int | None, on_host: int | None) -> "Budget":
        """The same, from a GPU's free bytes and the worker's share of its node's."""
        free, host = (share // 2, share * 4 // 10) if gpu is None else (gpu, share * 6 // 10)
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
        return self.host * 2 // 3

    @property
    def expert_tokens(self) -> int:
        """For the tokens of the experts that are being solved, and what was computed of them."""
        return min(self.device // 4, _MOST_EXPERT_TOKENS)

    @property
    def page(self) -> int:
        """Of a table of tokens. A page is put together on the device."""
        return min(self.device // 128, _LARGEST_PAGE)

    def experts_at_once(self, spec: ExpertsSpec, device: torch.device) -> int:
        room = min(self.device // 3, _EXPERT_BATCH_BYTES[device.type])
        return max(1, min(room // expert_bytes(spec), spec.count))
