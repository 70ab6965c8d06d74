"""Sums that must not depend on the order of CUDA's atomic additions."""

import torch

from workers.model.experts import ExpertsSpec, routing_of, stand_in

SPEC = ExpertsSpec("experts", 8, 16, 4, "gate_up_proj", False, False, True)
OUTCOMES = f"""
import torch
from workers.compress.smoothing import _pooled
from workers.model.experts import ExpertMath, ExpertsSpec, routing_of, stand_in

spec = {SPEC!r}
x = torch.randn(4096, 16).cuda()
picks = torch.randint(8, (4096, 6)).cuda()
weights = torch.rand(4096, 6).cuda()
up, down = torch.randn(8, 8, 16).cuda(), torch.randn(8, 16, 4).cuda()
slots = picks[:, 0].contiguous()

def experts():
    module = torch.nn.Module()
    module.act_fn = torch.tanh
    total = torch.zeros_like(x)
    routed = routing_of(spec, (x, picks, weights), {{}})
    ExpertMath(spec, module).add_outputs(total, *routed, range(8), up, down)
    return total

for name, compute in dict(
    index_add=lambda: x.new_zeros(8, 16).index_add_(0, slots, x),
    scatter_add=lambda: x.new_zeros(8, 6).scatter_add_(0, picks, weights),
    scatter_reduce=lambda: x.new_zeros(8).scatter_reduce_(0, slots, x[:, 0], "mean"),
    stand_in=lambda: stand_in(spec, x, picks, weights),
    experts=experts,
    pooled=lambda: _pooled(x[:, 0], slots),
).items():
    first, *later = (compute() for _ in range(6))
    assert all(torch.allclose(first, each, atol=1e-2) for each in later)
    if all(torch.equal(first, each) for each in later):
        print(name)
"""


def test_our_sums_repeat_where_torchs_do_not(on_a_gpu):
    repeating = on_a_gpu(OUTCOMES).split()
    assert repeating[-3:] == ["stand_in", "experts", "pooled"]
    assert len(repeating) == 3 or torch.cuda.is_available()  # a real GPU may happen to repeat


def test_repeated_picks_of_an_expert_become_one_pair():
    picks = torch.tensor([[3, 1, 3], [8, 8, 1], [2, 2, 2]])  # 8 is no expert
    weights = torch.tensor([[0.5, 0.1, 0.25], [1, 1, 0.3], [1, 2, 4]])
    _, routing = routing_of(SPEC, (torch.ones(3, 16), picks, weights), {})
    assert routing.experts.tolist() == [1, 1, 2, 3]
    assert routing.rows.tolist() == [0, 1, 2, 0]
    assert torch.equal(routing.weights, torch.tensor([0.1, 0.3, 7, 0.75]))


def test_the_stand_in_sums_over_each_tokens_picks():
    x = torch.randn(2, 5, 16)
    picks = torch.randint(9, (10, 3))
    weights = torch.rand(10, 3)
    parts = torch.sin(x.view(10, 1, 16).roll(1, 2) + picks[..., None])
    expected = (parts * (weights * (picks < 8))[..., None]).sum(1)
    torch.testing.assert_close(stand_in(SPEC, x, picks, weights), expected.view_as(x))
    assert not stand_in(SPEC, x, torch.full_like(picks, 8), weights).any()
