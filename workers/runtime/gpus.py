"""Which device a worker takes, and why not a GPU. Asking about the machine imports no torch."""

import glob
import os
from typing import TYPE_CHECKING

from workers.errors import InputError

if TYPE_CHECKING:
    import torch


def machine_has_gpus() -> bool:
    return bool(glob.glob("/dev/nvidia[0-9]*")) or os.path.exists("/dev/kfd")


def built_for_gpus() -> bool:
    import torch

    return torch.backends.cuda.is_built()


def usable_gpus() -> int:
    import torch

    refuse_unusable_gpus()
    return torch.cuda.device_count()


def refuse_unusable_gpus() -> None:
    """torch counts GPUs even where it cannot use them, as when the driver is too old for it."""
    import torch

    count = torch.cuda.device_count()
    if count and not torch.cuda.is_available():
        gpus = "GPUs" if count > 1 else "GPU"
        raise InputError(
            f"torch finds {count} {gpus} here and cannot use any: {_obstacle()}. "
            'To run on the CPU, set CUDA_VISIBLE_DEVICES=""'
        )


def local_device() -> "torch.device":
    """Ray shows each actor only its own GPU."""
    import torch

    refuse_unusable_gpus()
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def require_gpu(host: str) -> None:
    """For a worker that holds one of its cluster's GPUs, which a run on the CPU would waste."""
    import torch

    if not torch.cuda.is_available():
        raise InputError(
            f"a worker on {host} was given a GPU that torch cannot use: {_obstacle()}. To run on "
            'CPUs, start Ray with --num-gpus=0, or set CUDA_VISIBLE_DEVICES="" before it starts'
        )


def hide_unusable_gpus() -> None:
    """For a worker process that was given no GPU, so that a broken one does not stop it."""
    import torch

    if torch.cuda.device_count() and not torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def why_gpus_are_idle() -> str | None:
    """None where the machine has no GPU, or they were hidden on purpose, or torch can use them."""
    import torch

    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return None if hidden or not machine_has_gpus() or torch.cuda.is_available() else _obstacle()


def _obstacle() -> str:
    import torch

    if not built_for_gpus():
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch"
    reason = "torch gives no reason"
    try:
        torch.cuda.init()  # `is_available` warns once at most, while this raises the cause
    except (RuntimeError, AssertionError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
    return (
        f"{reason} (torch {torch.__version__} was built for CUDA {torch.version.cuda}, and "
        "`nvidia-smi` shows the newest that the driver runs). Update the driver, or install a "
        "torch that was built for it"
    )
