"""Statistics from 16-bit tokens. A CPU stands in for the one call to the tensor cores."""

import pytest
import torch

from workers.compress import products
from workers.compress.hessian import Hessian

CPU = torch.device("cpu")


@pytest.fixture
def spans(monkeypatch):
    seen = []

    def product(total, a, b):
        assert a.dtype == b.dtype != torch.float32
        seen.append(len(b))
        total += a.float() @ b.float()

    monkeypatch.setattr(products, "stays_half", lambda x: x.dtype != torch.float32)
    monkeypatch.setattr(products, "add_half_product", product)
    return seen


def gap(hessian, exact):
    return float((hessian.matrix() - exact).abs().max() / exact.abs().max())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_largest_inputs_neither_overflow_nor_round(spans, dtype):
    x = (torch.randn(20_000, 200) * 2e4).clamp(-65000, 65000).to(dtype)
    hessian = Hessian(200, CPU)
    hessian.add(x)
    assert gap(hessian, x.double().T @ x.double()) < 1e-5 and max(spans) == 8192
    assert hessian.packed.numel() < 0.8 * 200 * 200
    assert products.weighted(x, torch.full((20_000, 1), 1000.0)).isfinite().all()


def test_a_million_tokens_do_not_drift(spans):
    x, hessian, plain = (
        torch.full((128, 4), 1.1).bfloat16() + 0.01,
        Hessian(4, CPU),
        torch.zeros(4, 4),
    )
    for _ in range(1 << 13):
        hessian.add(x)
        plain += x.float().T @ x.float()
    exact = (x.double().T @ x.double()) * (1 << 13)
    assert (
        hessian.tokens == 1 << 20 and gap(hessian, exact) < 2e-5 < (plain / exact - 1).abs().max()
    )


IN_PLACE = """
import torch
from workers.compress.products import add_product
from workers.cuda.device import peak_bytes

for dtype in (torch.bfloat16, torch.float16):
    for rows in (1, 256):
        x = torch.randn(9000, 512).to("cuda", dtype)
        total = torch.ones(rows, 512, device="cuda")
        add_product(total, x[:, :rows], x)
        exact = 1 + x[:, :rows].double().T @ x.double()
        assert (total - exact).abs().max() < 1e-4 * exact.abs().max()
    print(peak_bytes(x.device, lambda: add_product(total, x[:, :rows], x)))
"""


def test_products_are_added_in_place_on_the_device(on_a_gpu):
    assert on_a_gpu(IN_PLACE).split() == ["0", "0"]


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_run_on_16_bit_products_solves_as_well(run, tiny, request, schedule, dtype):
    def error():
        _, report = run(tiny("mixtral", layers=2), schedule=schedule, dtype=dtype)
        return sum(module["error"] for module in report["modules"])

    exact, spans = error(), request.getfixturevalue("spans")
    assert error() == pytest.approx(exact, rel=0.05) and len(spans) > 20
