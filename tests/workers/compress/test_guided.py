"""Guided rounding, NVFP4's scales and tuning, on single matrices."""

from dataclasses import replace

import pytest
import torch

from workers.compress import gptq, products
from workers.compress.grids import FloatGrid, IntGrid, MxGrid, NvGrid
from workers.compress.hessian import factorize
from workers.compress.problem import MasksAndScales, SolverSettings, masks_and_shared_scales
from workers.compress.pruning import Pruning
from workers.compress.solver import Correction, OutputTile, solve, tile_bounds, token_weights
from workers.compress.tuning import Trainable, tune

ROWS = 96
COLUMNS = 160
NVFP4 = NvGrid(bits=4, group_size=16)
GRIDS = {
    "int3": IntGrid(bits=3, group_size=32),
    "int4 asymmetric": IntGrid(bits=4, group_size=32, symmetric=False),
    "int8 by row": IntGrid(bits=8),
    "fp8 by tensor": FloatGrid(bits=8, tile_rows=None),
    "fp8 by block": FloatGrid(bits=8, group_size=32, tile_rows=32),
    "nvfp4": NVFP4,
    "mxfp4": MxGrid(bits=4, group_size=32),
}


def correlated(width, seed):
    generator = torch.Generator().manual_seed(seed)
    mixing = (
        torch.randn(width, width, generator=generator) / torch.arange(1, width + 1)[:, None] ** 0.5
    )
    x = torch.randn(4096, width, generator=generator) @ mixing
    return x.T @ x


WEIGHT = torch.randn(ROWS, COLUMNS, generator=torch.Generator().manual_seed(0))
HESSIAN = correlated(COLUMNS, 1)
OUTPUTS = correlated(ROWS, 2)


def solved(settings, tiles=None, rows=slice(None)):
    given = masks_and_shared_scales(WEIGHT, settings, torch.float32, squares_n=HESSIAN.diagonal())
    arguments = (settings, torch.float32, Correction([4096]), given.part(rows=rows))
    return solve(WEIGHT[None, rows], HESSIAN[None].clone(), *arguments, tiles=tiles)[0]


def loss(solution, outputs=OUTPUTS):
    error = solution.quantized.dense() - WEIGHT
    return float((outputs @ error @ HESSIAN * error).sum())


def tiles_of(height):
    return [OutputTile(OUTPUTS[a:b, a:b], 4096) for a, b in tile_bounds(ROWS, height)]


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_the_output_side_lowers_the_loss_that_it_describes(grid):
    settings = SolverSettings(grid=grid)
    plain, whole = (solved(settings, tiles) for tiles in (None, tiles_of(ROWS)))
    assert loss(whole) < 0.75 * loss(plain)
    assert loss(whole) < loss(solved(settings, tiles_of(32))) < loss(plain)
    assert whole.quantized.codes.dtype == grid.code_dtype


def test_a_tile_is_rounded_alike_alone_and_beside_others():
    settings = SolverSettings(grid=GRIDS["int3"])
    together = solved(settings, tiles_of(48)).quantized.codes[48:]
    alone = solved(settings, tiles_of(48)[1:], slice(48, None)).quantized.codes
    assert (together == alone).float().mean() > 0.99


@pytest.mark.parametrize("grid", [GRIDS["int3"], NVFP4])
def test_tiles_of_mixed_heights_are_each_rounded_as_they_are_alone(grid):
    """Two of them share a batch without being neighbours, and one has fewer rows than blocks."""
    settings = SolverSettings(grid=grid)
    spans = [slice(0, 37), slice(37, 59), slice(59, 96)]
    tiles = [OutputTile(OUTPUTS[rows, rows], 4096) for rows in spans]
    together = solved(settings, tiles).quantized.dense()
    for tile, rows in zip(tiles, spans, strict=True):
        alone = solved(settings, [tile], rows).quantized.dense()
        assert torch.isclose(together[rows], alone, rtol=1e-3).float().mean() > 0.97


@pytest.mark.parametrize("factor", [torch.eye(ROWS), torch.zeros(ROWS, ROWS)])
def test_with_no_correlation_or_no_gradient_rows_are_rounded_on_their_own(factor):
    settings = SolverSettings(grid=GRIDS["int3"])
    found = solved(settings, [OutputTile(factor, 4096)]).quantized.codes
    assert (found == solved(settings, []).quantized.codes).float().mean() > 0.99


@pytest.mark.parametrize("grid", [GRIDS["int3"], NVFP4])
@pytest.mark.parametrize("tiles", [None, tiles_of(ROWS)])
def test_pruned_weights_stay_zero(grid, tiles):
    pruning = Pruning(method="sparsegpt", sparsity=0.5, pattern=(2, 4))
    dense = solved(SolverSettings(grid=grid, pruning=pruning), tiles).quantized.dense()
    assert ((dense.view(ROWS, -1, 4) == 0).sum(-1) >= 2).all()


def test_a_token_counts_by_the_root_of_its_gradients_size():
    weights = token_weights(torch.tensor([0, 0, 1.0, 4, 400]))
    torch.testing.assert_close(weights**4, torch.tensor([0, 0, 0.3, 1.05, 100.05]))
    assert token_weights(torch.zeros(3)) is None


def test_a_token_with_massive_activations_counts_for_only_so_many_others():
    sizes = torch.tensor([5e5, 100, 1, 1, 1, 1, 0])
    shares = token_weights(torch.ones(7), sizes) ** 2 * sizes
    torch.testing.assert_close(shares / shares[2], torch.tensor([128, 100, 1, 1, 1, 1, 0.0]))
    assert token_weights(torch.ones(7), torch.zeros(7)).min() > 1


@pytest.mark.parametrize("name", ["int3", "int4 asymmetric", "nvfp4"])
def test_rows_that_one_token_alone_uses_are_not_ruined_for_all_others(name):
    """Its gradient is large in one row and small in a few, which can then take that row's error."""
    outputs = torch.eye(ROWS)
    g = torch.zeros(ROWS)
    g[0] = 10
    g[1:4] = 0.1
    outputs[:4] = 0
    settings = SolverSettings(grid=GRIDS[name])
    plain, guided = (
        (solved(settings, tiles).quantized.dense() - WEIGHT).norm(dim=1).max()
        for tiles in (None, [OutputTile(outputs + g.outer(g), 4096)])
    )
    assert guided < 2 * plain


def test_nvfp4_scales_by_the_groups_hessians_beat_scales_chosen_beforehand():
    settings = SolverSettings(grid=NVFP4)
    local, beforehand = solved(settings), solved(replace(settings, search="mse"))
    assert loss(local, torch.eye(ROWS)) < 0.92 * loss(beforehand, torch.eye(ROWS))
    scale = local.quantized.scale
    assert torch.equal(scale.to(torch.float8_e4m3fn).float(), scale) and (scale > 0).all()


def test_nvfp4_reports_its_true_loss_for_each_matrix_of_a_batch():
    weights = torch.stack([WEIGHT, WEIGHT.flip(1) * 100, torch.zeros_like(WEIGHT)])
    hessians = torch.stack([HESSIAN, correlated(COLUMNS, 3), HESSIAN])
    factors = factorize(hessians, 0.01, run=16)
    settings = SolverSettings(grid=NVFP4)
    given = MasksAndScales.batched(
        masks_and_shared_scales(weight, settings, torch.float32) for weight in weights
    )
    solver = gptq.Gptq(hessians, factors, settings, torch.float32)
    matrices, losses, _ = solver.round(weights.mT.contiguous(), None, given.shared_BGm)
    errors = torch.stack([each.dense() for each in matrices]) - weights
    torch.testing.assert_close(losses, (errors @ hessians * errors).sum(2), rtol=2e-3, atol=0)


@pytest.mark.parametrize(("panel", "strips"), [(16, 1), (32, 2), (48, 16)])
def test_nvfp4_does_not_depend_on_its_panels_and_strips(monkeypatch, panel, strips):
    usual = solved(SolverSettings(grid=NVFP4)).quantized.dense()
    monkeypatch.setattr(gptq, "_LOCAL_PANEL", panel)
    monkeypatch.setattr(gptq, "_STRIPS", strips)
    monkeypatch.setattr(gptq, "_TALLEST_STRIP", 4 * panel)
    found = solved(SolverSettings(grid=NVFP4)).quantized.dense()
    assert torch.isclose(found, usual).all(1).sum() >= ROWS - 2


def test_an_nvfp4_hessian_that_cannot_be_factored_falls_back():
    settings = SolverSettings(grid=NVFP4)
    fixed = masks_and_shared_scales(WEIGHT, settings, torch.float32)
    hessian = torch.zeros(1, COLUMNS, COLUMNS)
    (found,) = solve(WEIGHT[None], hessian, settings, torch.float32, fixed=fixed)
    assert found.idle and found.error < 0.02


def tuned(start, grid, target, held_out_target, is_sparse=False):
    def held_out(weights):
        return float((weights[0] - held_out_target).square().sum())

    matrix = Trainable(start, grid, is_sparse)
    (found,), ratio = tune([matrix], 150, lambda _, weights: [weights[0] - target], held_out)
    assert ratio == pytest.approx(held_out([found.dense()]) / held_out([start.dense()]))
    return found, ratio


@pytest.mark.parametrize("name", ["int3", "int4 asymmetric", "nvfp4"])
def test_tuning_moves_codes_and_free_scales_toward_its_target(name):
    start = solved(SolverSettings(grid=GRIDS[name])).quantized
    target = 1.1 * WEIGHT + 0.3 * WEIGHT.flip(0)
    found, ratio = tuned(start, GRIDS[name], target, target, is_sparse=True)
    assert ratio < 0.9 and not torch.equal(found.codes.float(), start.codes.float())
    assert torch.equal(found.scale, start.scale) == (name == "nvfp4")
    assert not found.dense()[start.dense() == 0].any()


def test_tuning_that_is_worse_on_what_is_held_out_is_dropped():
    start = solved(SolverSettings(grid=GRIDS["int3"])).quantized
    found, ratio = tuned(start, GRIDS["int3"], 2 * WEIGHT, 0.9 * WEIGHT)
    assert found is start and ratio == 1


def test_onednns_product_has_the_usual_gradients(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(products, "_LEAST_PRODUCTS", 1)
    given = [
        each.clone().requires_grad_()
        for each in (HESSIAN.view(2, -1, COLUMNS), WEIGHT, WEIGHT[:, 0])
    ]
    ours, usual = (
        torch.autograd.grad(product(*given).square().sum(), given)
        for product in (products.linear, torch.nn.functional.linear)
    )
    assert all((a - b).norm() < 1e-5 * b.norm() for a, b in zip(ours, usual, strict=True))
