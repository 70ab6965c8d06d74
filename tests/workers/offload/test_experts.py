"""A forward of a mixture loads the experts that it routes to, and no others."""

import copy

import pytest
import torch
from torch import nn

from scripts.tiny import tiny_model
from workers import load_offloaded
from workers.offload import (
    align_module_device,
    disable_offloading,
    get_offloaded_device,
    offloaded_dispatch,
    offloaded_state_dict,
)
from workers.offload.hooks import hook_of
from workers.offload.weights_map import Prefetcher

TOKEN = torch.tensor([[5]])
IDS = torch.arange(3, 20)[None]
SIZES = {"layers": 2, "num_local_experts": 16}


@pytest.fixture
def loaded(monkeypatch):
    """The bytes of experts in each load."""
    sizes, load = [], Prefetcher._load

    def counted(self, keys, device):
        sizes.extend(self._weights.info(key).nbytes for key in keys if "experts" in str(key))
        return load(self, keys, device)

    monkeypatch.setattr(Prefetcher, "_load", counted)
    return sizes


def expert_bytes(model):
    named = model.named_parameters()
    return sum(each.nbytes for name, each in named if "experts" in name and each.ndim == 3)


@pytest.mark.parametrize("source", ["disk", "checkpoint"])
@pytest.mark.parametrize("how", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss"])
@torch.no_grad()
def test_a_token_loads_its_two_experts_of_sixteen(tiny, loaded, family, how, source):
    plain = tiny_model(family, **SIZES)
    if source == "disk":
        model = offloaded_dispatch(copy.deepcopy(plain), "cpu", "disk")
    else:
        model = load_offloaded(tiny(family, **SIZES), "cpu")
    for each in (model, plain):
        each.set_experts_implementation(how)
    torch.testing.assert_close(model(TOKEN).logits, plain(TOKEN).logits)
    biases = sum(each.nbytes for name, each in plain.named_parameters() if "proj_bias" in name)
    assert sum(loaded) - biases == expert_bytes(plain) * 2 // 16
    torch.testing.assert_close(model(IDS).logits, plain(IDS).logits)
    assert all(each.is_meta for each in model.parameters())


class Listed(nn.Module):
    """Its experts are modules, and it calls every one, as many models' own code does."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(6))

    def forward(self, x):
        chosen = x[:, :6].argmax(1)
        y = torch.zeros_like(x)
        for at, expert in enumerate(self.experts):
            y[chosen == at] = expert(x[chosen == at])
        return y


@torch.no_grad()
def test_a_list_of_experts_loads_those_that_get_tokens(loaded):
    plain, x = nn.Sequential(Listed(), Listed()), torch.randn(1, 8)
    model = offloaded_dispatch(copy.deepcopy(plain), "cpu", "disk")
    assert torch.equal(model(x), plain(x)) and loaded == [8 * 8 * 4] * 2


@torch.no_grad()
def test_a_kernel_that_takes_the_address_of_the_experts_finds_them_there():
    plain = tiny_model("mixtral", **SIZES)
    model, found = offloaded_dispatch(copy.deepcopy(plain), "cpu", "disk"), []

    def kernel(experts, _):
        address = experts.down_proj[3].data_ptr()
        found.append(address == experts.down_proj[3].data_ptr() and experts.down_proj[3].clone())

    model.model.layers[1].mlp.experts.register_forward_pre_hook(kernel)
    model(TOKEN)
    assert not found[0].is_meta
    assert torch.equal(found[0], plain.model.layers[1].mlp.experts.down_proj[3])
    assert all(each.is_meta for each in model.parameters())


@torch.no_grad()
def test_experts_need_not_fit_the_device_and_are_the_last_to_stay():
    plain = tiny_model("mixtral", **SIZES)
    layer = expert_bytes(plain) // 2
    model = offloaded_dispatch(copy.deepcopy(plain), "cpu", "disk", device_memory=layer // 3)
    torch.testing.assert_close(model(IDS).logits, plain(IDS).logits)
    assert hook_of(model).dispatch.peak_bytes <= layer // 3
    assert not model.model.layers[0].self_attn.q_proj.weight.is_meta
    offloaded_dispatch(model, "cpu", "disk", host_memory=layer * 3 // 2)
    tiers = [str(get_offloaded_device(each.mlp.experts)) for each in model.model.layers]
    assert tiers == ["cpu", "disk"]


@torch.no_grad()
def test_contexts_have_all_experts_and_one_expert_can_be_changed(tiny):
    plain, model = tiny_model("mixtral", **SIZES), load_offloaded(tiny("mixtral", **SIZES), "cpu")
    experts = model.model.layers[0].mlp.experts
    with align_module_device(experts):
        assert not experts.down_proj.is_meta
    with disable_offloading():
        model(TOKEN)
        assert not experts.down_proj.is_meta
    for each in (model, plain):
        each.model.layers[0].mlp.experts.gate_up_proj[7, :5].zero_()
    torch.testing.assert_close(offloaded_state_dict(model), dict(plain.state_dict()))


@torch.no_grad()
def test_a_compiled_block_of_experts_runs():
    torch._dynamo.reset()
    plain = tiny_model("mixtral", **SIZES)
    model = offloaded_dispatch(copy.deepcopy(plain), "cpu", "disk")
    for block in model.model.layers:
        block.compile(backend="eager")
    torch.testing.assert_close(model(IDS, use_cache=False).logits, plain(IDS).logits)
