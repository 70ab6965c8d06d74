"""Measuring the peak GPU memory of a call."""

from collections.abc import Callable

import torch


def peak_bytes(device: torch.device, call: Callable[[], object]) -> int:
    """The most that was allocated during the call, over what was before it."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before
