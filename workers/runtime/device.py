"""A worker's device: its compute type, and how its memory is shared out."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from workers.compress.products import has_bfloat16_units
from workers.cuda.device import free_bytes
from workers.runtime.machine import free_host_bytes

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
        """Return the budgets given, or shares of what is free for each of a node's `neighbours`."""
        free = free_bytes(device) if device.type == "cuda" else None
        return Budget.within(free, free_host_bytes() // neighbours, on_device, on_host)

    @staticmethod
    def within(gpu: int | None, share: int, on_device: int | None, on_host: int | None) -> "Budget":
        """Return the same, from a GPU's free bytes and the worker's share of its node's memory."""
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
        """Return how many logits of each model an evaluation compares at a time."""
        return _CPU_LOGITS if device.type == "cpu" else self.device // 4 // _LOGIT_BYTES

    def experts_at_once(self, shapes: Iterable[tuple[int, int]], device: torch.device) -> int:
        """Return how many experts with matrices of these shapes are solved in one batch."""
        room = min(self.device // 3, _EXPERT_BATCH_BYTES[device.type])
        # The solver keeps four float32 copies of a matrix, and six of its Hessian.
        each = sum(4 * (4 * rows * columns + 6 * columns * columns) for rows, columns in shapes)
        return max(1, room // each)


@dataclass(frozen=True, kw_only=True)
class NodeFacts:
    """What a worker's node has free."""

    device: str
    threads: int
    device_bytes: int | None  # None on a CPU
    host_bytes: int
    scratch: Path
    scratch_bytes: int
    versions: dict[str, str]

    @staticmethod
    def of(device: torch.device, scratch: Path) -> "NodeFacts":
        cuda = device.type == "cuda"
        return NodeFacts(
            device=torch.cuda.get_device_name(device) if cuda else "cpu",
            threads=torch.get_num_threads(),
            device_bytes=free_bytes(device) if cuda else None,
            host_bytes=free_host_bytes(),
            scratch=scratch,
            scratch_bytes=shutil.disk_usage(scratch).free,
            versions=library_versions(),
        )


def library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "transformers", "compressed-tensors")}


def fastest_dtype(device: torch.device, source: torch.dtype) -> torch.dtype:
    """Return the fastest compute type that is safe here, for a source of this type."""
    if device.type == "cuda":
        if source == torch.float16:  # it was trained or tested in this range
            return source
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32
    # Without units for it, bfloat16 is several times slower than float32 on a CPU. A source of
    # another type would be rounded by it, which the user has to ask for.
    is_fast = source == torch.bfloat16 and has_bfloat16_units()
    return torch.bfloat16 if is_fast else torch.float32


@contextmanager
def full_precision() -> Iterator[None]:
    """Turn off TF32, sums in float16 and autocast. The caller's settings come back afterwards.

    A Cholesky factor of a Hessian does not survive TF32's ten bits. Autocast is turned off for
    this thread, and the rest for the process, as torch keeps them.
    """
    cuda: Any = torch.backends.cuda.matmul
    mkldnn: Any = torch.backends.mkldnn
    with ExitStack() as undo:
        # torch refuses to read its old flag while the new ones contradict it, so they go first.
        for flags in (cuda, mkldnn.matmul):
            undo.callback(_restore, flags, flags.fp32_precision)
            flags.fp32_precision = "ieee"
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        undo.callback(setattr, cuda, "allow_fp16_accumulation", cuda.allow_fp16_accumulation)
        cuda.allow_fp16_accumulation = False
        for device in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        yield


def _restore(flags: Any, precision: str) -> None:
    """Restore a precision. One that came from a wider setting goes on following that setting."""
    flags.fp32_precision = "none"
    if flags.fp32_precision != precision:
        flags.fp32_precision = precision
