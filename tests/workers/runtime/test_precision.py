"""A caller's settings for float32 products, in each of the ways that torch has to make them."""

from contextlib import suppress

import pytest
import torch

from workers.runtime.device import full_precision

backends = torch.backends
CHOICES = {
    "nothing": [],
    "old flag": [(backends.cuda.matmul, "allow_tf32", True)],
    "new flag": [(backends.cuda.matmul, "fp32_precision", "tf32")],
    "all backends": [(backends, "fp32_precision", "tf32")],
    "bfloat16 on CPUs": [(backends.mkldnn.matmul, "fp32_precision", "bf16")],
    "both": [(backends.cuda.matmul, "allow_tf32", True), (backends, "fp32_precision", "ieee")],
    "float16 sums": [(backends.cuda.matmul, "allow_fp16_accumulation", True)],
}


def settings():
    """Each as torch reads it, or None where it refuses to as the old and new flags disagree."""
    cuda = backends.cuda.matmul
    old = [None, None]
    with suppress(RuntimeError):
        old[0] = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        old[1] = cuda.allow_tf32
    new = [cuda.fp32_precision, backends.mkldnn.matmul.fp32_precision]
    return [*old, *new, cuda.allow_fp16_accumulation]


@pytest.fixture(autouse=True)
def defaults_afterwards():
    yield
    torch.set_float32_matmul_precision("highest")
    for flags in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
        flags.fp32_precision = "none"
    backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.parametrize("level", [None, "high", "medium"])
@pytest.mark.parametrize("choice", CHOICES)
def test_the_callers_choice_is_set_aside_and_comes_back(choice, level):
    if level:
        torch.set_float32_matmul_precision(level)
    for flags, name, value in CHOICES[choice]:
        setattr(flags, name, value)
    before = settings()
    with pytest.raises(KeyboardInterrupt), full_precision():
        assert settings() == ["highest", False, "ieee", "ieee", False]
        raise KeyboardInterrupt
    assert settings() == before


def test_a_choice_for_all_backends_can_still_be_taken_back():
    backends.fp32_precision = "tf32"
    with full_precision():
        assert backends.cuda.matmul.fp32_precision == "ieee"
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == "ieee"


def test_autocast_is_off_within():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with full_precision():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16
