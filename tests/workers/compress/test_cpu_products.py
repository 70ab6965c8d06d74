"""oneDNN's products, which only some CPUs take, beside float64's."""

import pytest
import torch

from orchestrator import evaluate
from scripts.tiny import token_rows
from workers.compress import products
from workers.compress.hessian import Hessian
from workers.compress.products import add_product

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "_LEAST_PRODUCTS", 1)


@torch.no_grad()
def test_views_and_biases_give_the_exact_product():
    x = torch.randn(3, 40, 50)[:, ::2, 5:]
    layer = torch.nn.Linear(45, 30)
    expected = x.double() @ layer.weight.double().T + layer.bias
    products.speed_up_linears(layer)
    assert products.by_onednn(x, layer.weight)
    torch.testing.assert_close(layer(x), expected.float())

    rows = x.flatten(0, 1)
    add_product(total := torch.ones(10, 35), rows[:, 10:20], rows[:, 10:])
    torch.testing.assert_close(
        total, (1 + rows[:, 10:20].double().T @ rows[:, 10:].double()).float()
    )


@torch.no_grad()
def test_no_view_reaches_the_reference_kernel(capfd):
    x = torch.randn(256, 300)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        Hessian(300, x.device).add(x)
        add_product(torch.zeros(100, 200), x[:, :100], x[:, 100:])
        products.linear(x[:, 100:], x[::2, :200])
    kernels = [line for line in capfd.readouterr().out.splitlines() if "inner_product" in line]
    assert len(kernels) == 6 and not [line for line in kernels if ",ref" in line]


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
def test_a_run_on_them_solves_as_well(run, tiny, monkeypatch, schedule):
    def error():
        _, report = run(tiny("qwen2_moe", layers=2), schedule=schedule)
        return sum(module["error"] for module in report["modules"])

    ours = error()
    monkeypatch.setattr(products, "prefers_onednn", lambda: False)
    assert ours == pytest.approx(error(), rel=0.02)


@torch.no_grad()
def test_rounded_products_leave_massive_channels_positive_definite(bfloat16_units):
    bfloat16_units(True)
    torch.manual_seed(0)
    x = torch.randn(1024, 200)
    x[0, :8] = 3000 * torch.randn(8)
    hessian = Hessian(200, x.device)
    hessian.add(x := x.bfloat16())
    exact = x.double().T @ x.double()
    assert torch.linalg.eigvalsh(exact.bfloat16().double())[0] < 0
    assert torch.linalg.eigvalsh(hessian.matrix().double())[0] > 0
    torch.testing.assert_close(hessian.matrix().double(), exact, rtol=0.025, atol=0.01)


@pytest.mark.parametrize(("family", "scheme"), [("llama", "W8A16"), ("qwen2_moe", "W4A16")])
def test_statistics_in_bfloat16_lose_no_more(run, tiny, bfloat16_units, family, scheme):
    source = tiny(family, layers=2, dtype=torch.bfloat16)

    def kl(has_units):
        bfloat16_units(has_units)
        out, _ = run(source, data=token_rows([64] * 32), scheme=scheme, dtype="bfloat16")
        held_out = token_rows([64] * 16, seed=1)
        return evaluate(source, out, held_out, threads=1, quiet=True, dtype="float32")["kl"]

    exact, rounded = kl(False), kl(True)
    assert exact != rounded < 1.1 * exact


@pytest.mark.parametrize(
    ("unit", "cap", "has"),
    [
        ("avx512_bf16", "", True),
        ("amx_bf16", "AVX512_CORE_AMX", True),
        ("avx512_bf16", "avx512_core", False),
        ("avx512_f", "", False),
    ],
)
def test_only_units_that_onednn_may_use_count(monkeypatch, unit, cap, has):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {unit: True})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    assert products.has_bfloat16_units.__wrapped__() is has
