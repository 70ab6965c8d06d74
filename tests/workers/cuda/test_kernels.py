"""Triton chooses its interpreter as it is imported, so these run in processes of their own."""

import sys

import torch

from workers.compress import kernels


def table(python, action, **env):
    process = python("-m", "scripts.gpu.kernel_checks", action, env=env)
    printed, said = process.communicate()
    assert process.returncode == 0, said
    return [line.split(" | ") for line in printed.splitlines()]


def test_the_kernels_agree_with_their_references_under_the_interpreter(python):
    rows = table(python, "compare", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    assert {"int4", "fp8", "fp4"} < {name for name, _, _ in rows}
    assert all(float(codes) < 0.002 and float(gap) < 1e-4 for _, codes, gap in rows), rows


def test_the_kernels_compile_for_ampere_and_hopper(python, tmp_path):
    rows = table(python, "compile", TRITON_CACHE_DIR=str(tmp_path), TRITON_INTERPRET=None)
    assert len(rows) == 12 and all(int(nbytes) > 1000 for _, nbytes in rows)


def test_without_triton_there_is_a_reason_and_no_kernel(monkeypatch):
    monkeypatch.setitem(sys.modules, "workers.compress.kernels.launch", None)
    assert "kernels.launch" in kernels.obstacle.__wrapped__(torch.device("cpu"))
    monkeypatch.setattr(kernels, "obstacle", lambda _: "No module named 'triton'")
    assert kernels.for_device(torch.device("cuda")) is None
