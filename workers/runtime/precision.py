"""Float32 products at full precision, whatever the calling program has chosen for its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """No TF32, no sums in float16, and no autocast. The caller's settings come back afterwards.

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
    """A value that came from a wider setting, such as all backends', goes on following that."""
    flags.fp32_precision = "none"
    if flags.fp32_precision != precision:
        flags.fp32_precision = precision
