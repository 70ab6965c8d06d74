"""oneDNN's products, which only some CPUs take, beside float64's."""

import pytest
import torch

from workers.compress import cpu_products
from workers.compress.hessian import Hessian
from workers.compress.products import add_product

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(cpu_products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(cpu_products, "_LEAST_PRODUCTS", 1)


@torch.no_grad()
def test_views_and_biases_give_the_exact_product():
    x = torch.randn(3, 40, 50)[:, ::2, 5:]
    layer = torch.nn.Linear(45, 30)
    expected = x.double() @ layer.weight.double().T + layer.bias
    cpu_products.speed_up_linears(layer)
    assert cpu_products.by_onednn(x, layer.weight)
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
        cpu_products.linear(x[:, 100:], x[::2, :200])
    kernels = [line for line in capfd.readouterr().out.splitlines() if "inner_product" in line]
    assert len(kernels) == 6 and not [line for line in kernels if ",ref" in line]


@pytest.mark.parametrize("schedule", ["pipeline", "sequential"])
def test_a_run_on_them_solves_as_well(run, tiny, monkeypatch, schedule):
    def error():
        _, report = run(tiny("qwen2_moe", layers=2), schedule=schedule)
        return sum(module["error"] for module in report["modules"])

    ours = error()
    monkeypatch.setattr(cpu_products, "prefers_onednn", lambda: False)
    assert ours == pytest.approx(error(), rel=0.02)
